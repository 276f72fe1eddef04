//! Splits, resource limits, and the handling of the output directory.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;

use super::*;

fn read_dataset_files(dataset: &Dataset) -> Vec<(String, Vec<u8>)> {
    let read_file = |name: String| (name.clone(), dataset.location().join(&name).read().unwrap().to_vec());
    dataset.location().list_files().unwrap().into_iter().map(read_file).collect()
}

#[test]
fn output_is_independent_of_thread_count_and_memory_limit() {
    let directory = TestDirectory::new();
    // Long and short values, most of them seen once, and more distinct numbers than a histogram has bins.
    let format_row = |row: u64| {
        format!("{},{}.5,k{},a-long-value-{}\n", row * row % 7 / 4, row, row * row % 50_021, row % 9001)
    };
    let text = "label,x,short,long\n".to_owned() + &(0..100_000).map(format_row).collect::<String>();
    let options = ConvertOptions {
        split: "random:80,10,10".parse().ok(),
        ..build_options(&[directory.write_file("rows", text)])
    };
    let [with_large_limit, with_small_limit] =
        [(2 << 30, 1), (1 << 20, 3)].map(|(memory_limit, thread_count)| {
            convert_dataset(
                &options,
                &directory.allocate_location(),
                &ConvertResources { memory_limit, thread_count, scratch_directory: None },
                &(),
            )
            .unwrap()
        });
    assert!(read_dataset_files(&with_large_limit) == read_dataset_files(&with_small_limit));
}

#[test]
fn spilled_vocabulary_maps_every_row_to_its_value() {
    // A few values recur throughout, and the others, short and long, exceed the pre-aggregation table.
    let format_key = |row: u64| match row * 7919 % 10 {
        0..3 => format!("k{}", row % 50),
        3..7 => format!("{}", row * row % 100_003),
        _ => format!("a-long-value-{}", row % 70_001),
    };
    let format_row = |row: u64| format!("{},{},{}\n", row % 2, row + 1, format_key(row));
    let directory = TestDirectory::new();
    let text = "label,w,key\n".to_owned() + &(0..200_000).map(format_row).collect::<String>();
    let mut options = build_options(&[directory.write_file("rows", &text)]);
    options.valid = vec![directory.write_file("again", text + &format_row(0))];
    options.roles =
        ColumnRoles { weight: Some("w".into()), allow_leak: split_names("key"), ..ColumnRoles::default() };
    let resources = ConvertResources { memory_limit: 4 << 20, ..ConvertResources::default() };
    let dataset = convert_dataset(&options, &directory.allocate_location(), &resources, &()).unwrap();

    let (values, mut counts) = (read_first_vocabulary(&dataset), HashMap::new());
    (0..200_000).for_each(|row| *counts.entry(format_key(row)).or_insert(0) += 1);
    assert!(values.len() == counts.len() && values.iter().rev().map(|value| counts[value]).is_sorted());
    let examples = read_examples(&dataset, &fit_features(&dataset), DatasetSplit::Valid);
    let actual = examples.iter().map(|example| values[(example.ids[0] - FIRST_ID) as usize].clone());
    assert!(actual.eq((0..200_000).chain([0]).map(format_key)));
}

#[test]
fn rows_sorted_by_label_are_split_randomly_unless_tail_is_requested() {
    let directory = TestDirectory::new();
    let run_conversion = |text: &str, split: Option<&str>, output: &Location| {
        let mut options = build_options(&[directory.write_file("rows", text)]);
        (options.split, options.roles.weight) = (split.map(|split| split.parse().unwrap()), Some("w".into()));
        convert_dataset(&options, output, &ConvertResources::default(), &())
    };
    let compute_fingerprint = |text: &str, split| {
        run_conversion(text, split, &directory.allocate_location()).unwrap().get_fingerprint().to_owned()
    };
    // Positives last, positives first, and five days that are each sorted.
    let label_orders: [fn(u64) -> bool; 3] = [|row| row >= 9700, |row| row < 2500, |row| row % 2000 >= 1500];
    for text in label_orders.map(|label| generate_numbered_rows(10_000, label)) {
        let output = directory.allocate_location();
        let dataset = run_conversion(&text, None, &output).unwrap();
        assert!(
            (dataset.get_positive_rate(DatasetSplit::Train) - dataset.get_positive_rate(DatasetSplit::Valid))
                .abs()
                < 0.05
        );
        assert_eq!(dataset.get_fingerprint(), compute_fingerprint(&text, Some("random:90,10")));
        assert_ne!(dataset.get_fingerprint(), compute_fingerprint(&text, Some("tail:90,10")));
        assert!(
            run_conversion(&text, None, &output).is_ok()
                && run_conversion(&text, Some("random:90,10"), &output).is_ok()
        );
        assert_contains(
            &get_error_message(run_conversion(&text, Some("tail:90,10"), &output)),
            &["option `split` was \"random:90,10\""],
        );
    }
    // Rare positives, short runs, and one class.
    let label_orders: [fn(u64) -> bool; 3] = [|row| row % 2000 == 7, |row| row % 80 < 20, |_| false];
    for text in label_orders.map(|label| generate_numbered_rows(10_000, label)) {
        assert_eq!(compute_fingerprint(&text, None), compute_fingerprint(&text, Some("tail:90,10")));
    }
}

#[test]
fn wide_rows_round_trip_through_many_files_and_spills() {
    let directory = TestDirectory::new();
    let header: Vec<_> = (0..1100).map(|column| format!("c{column}.0")).collect();
    let format_row = |row: u64| format!("{},{}{}\n", row % 2, row + 1, ",".repeat(1100));
    let text = format!("label,w,{}\n", header.join(",")) + &(0..36_000).map(format_row).collect::<String>();
    let mut options = build_options(&[directory.write_file("rows", text)]);
    options.roles = ColumnRoles { weight: Some("w".into()), numeric: header, ..ColumnRoles::default() };
    let resources = ConvertResources { memory_limit: 128 << 20, ..ConvertResources::default() };
    let dataset = convert_dataset(&options, &directory.allocate_location(), &resources, &()).unwrap();
    assert!(dataset.location().join("train").list_files().unwrap().len() >= 8);
    let mut rows = [DatasetSplit::Train, DatasetSplit::Valid]
        .map(|split| get_row_numbers(&read_examples(&dataset, &fit_features(&dataset), split)));
    rows[0].sort_unstable();
    assert!(rows.concat().into_iter().eq(0..36_000));
}

#[test]
fn splits_have_exact_sizes_and_held_out_rows_keep_their_order() {
    let (directory, text) = (TestDirectory::new(), generate_numbered_rows(1000, |row| row % 3 == 0));
    let read_splits = |split| {
        let dataset = convert_numbered_rows(&directory, &text, split);
        DatasetSplit::ALL
            .map(|split| get_row_numbers(&read_examples(&dataset, &fit_features(&dataset), split)))
    };
    let [train, valid, test] = read_splits("tail:70,20,10");
    assert!(!train.is_sorted() && valid.into_iter().eq(700..900) && test.into_iter().eq(900..1000));

    let random = read_splits("random:80,10,10");
    assert_eq!(random.each_ref().map(Vec::len), [800, 100, 100]);
    assert!(random[1].is_sorted() && random[2].is_sorted() && random[1][0] < 100);
    let mut all = random.concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..1000));

    for invalid_text in ["tail:90,20", "tail:0,100", "tail:110,-10", "head:90,10", "random", "tail:nan,10"] {
        assert!(invalid_text.parse::<SplitStrategy>().is_err(), "{invalid_text}");
    }
}

#[test]
fn vocabularies_and_statistics_use_only_training_rows() {
    let directory = TestDirectory::new();
    let mut options =
        build_options(&[directory.write_file("train", "label,x,key\n1,1.5,a\n0,,b\n0,4.5,b\n0,3,\n")]);
    options.valid = vec![directory.write_file("valid", "KEY,label,x\na,1,900\na,1,\na,0,\nc,1,\n")];
    options.test = vec![directory.write_file("test", "0,1,d\n")];
    let dataset = directory.convert_inputs(&options).unwrap();
    assert_eq!(read_first_vocabulary(&dataset), ["b", "a"]);
    let x = &dataset.get_number_statistics()[0];
    assert_eq!((x.missing_count, x.min, x.mean, x.max), (1, 1.5, 3.0, 4.5));
    assert_eq!(DatasetSplit::ALL.map(|split| dataset.get_positive_rate(split)), [0.25, 0.75, 0.0]);
    assert_eq!(DatasetSplit::ALL.map(|split| dataset.get_unseen_rate(split)), [0.0, 0.25, 1.0]);
    let ids: Vec<_> = read_examples(&dataset, &fit_features(&dataset), DatasetSplit::Valid)
        .iter()
        .map(|example| example.ids[0])
        .collect();
    assert_eq!(ids, [3, 3, 3, OOV_ID]);

    options.split = "tail:90,10".parse().ok();
    assert_contains(&get_error_message(directory.convert_inputs(&options)), &["both give validation rows"]);
}

/// Counts the stages, and can abort a conversion with a panic at the start of one.
#[derive(Default)]
struct StageCounter {
    stop_at: Option<ConvertStage>,
    stage_count: AtomicU64,
}

impl ConvertProgress for StageCounter {
    fn begin_stage(&self, stage: ConvertStage, _: u64) {
        assert_ne!(Some(stage), self.stop_at, "aborted by the test");
        self.stage_count.fetch_add(1, Ordering::Relaxed);
    }
}

/// Converts two files, aborts before the rows are written, and returns the staged files.
fn interrupt_conversion(directory: &TestDirectory, output: &Location) -> (ConvertOptions, Vec<PathBuf>) {
    let options = build_options(&[
        directory.write_file("a", generate_criteo_rows(200)),
        directory.write_file("b", generate_criteo_rows(100)),
    ]);
    let interrupter = StageCounter { stop_at: Some(ConvertStage::Writing), ..StageCounter::default() };
    assert!(
        catch_unwind(AssertUnwindSafe(|| convert_dataset(
            &options,
            output,
            &ConvertResources::default(),
            &interrupter
        )))
        .is_err()
    );
    assert!(!Dataset::is_at(output).unwrap());
    let staged_files = output.list_files().unwrap().into_iter().filter(|name| name.ends_with(".blocks"));
    (options, staged_files.map(|name| output.join(&name).as_local_path().unwrap().to_owned()).collect())
}

#[test]
fn interrupted_conversion_leaves_no_dataset_and_reuses_staged_files() {
    struct ModificationChecker(Vec<PathBuf>);
    impl ConvertProgress for ModificationChecker {
        fn begin_stage(&self, _: ConvertStage, _: u64) {
            self.0.iter().for_each(|file| {
                assert_eq!(file.metadata().unwrap().modified().unwrap(), std::time::UNIX_EPOCH)
            });
        }
    }
    let directory = TestDirectory::new();
    let output = directory.allocate_location();
    let (options, staged_files) = interrupt_conversion(&directory, &output);
    assert_eq!(staged_files.len(), 2);
    staged_files
        .iter()
        .for_each(|file| std::fs::File::open(file).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap());
    let resumed =
        convert_dataset(&options, &output, &ConvertResources::default(), &ModificationChecker(staged_files))
            .unwrap();
    assert!(read_dataset_files(&resumed) == read_dataset_files(&directory.convert_inputs(&options).unwrap()));
}

#[test]
fn corrupt_staged_file_is_detected_and_parsed_again() {
    let directory = TestDirectory::new();
    let output = directory.allocate_location();
    let (options, staged_files) = interrupt_conversion(&directory, &output);
    let mut content = std::fs::read(&staged_files[0]).unwrap();
    content[1000..5000].fill(0);
    std::fs::write(&staged_files[0], content).unwrap();
    let run_conversion = || convert_dataset(&options, &output, &ConvertResources::default(), &());
    assert_contains(&get_error_message(run_conversion()), &["corrupt", "again"]);
    assert_eq!(
        run_conversion().unwrap().get_fingerprint(),
        directory.convert_inputs(&options).unwrap().get_fingerprint()
    );
}

#[test]
fn convert_reuses_matching_output_and_otherwise_requires_overwrite() {
    let directory = TestDirectory::new();
    let (output, mut options) = (
        directory.allocate_location(),
        build_options(&[directory.write_file("rows", generate_criteo_rows(100))]),
    );
    let stage_counter = StageCounter::default();
    let run_conversion = |options: &ConvertOptions| {
        convert_dataset(options, &output, &ConvertResources::default(), &stage_counter)
    };
    let first = read_dataset_files(&run_conversion(&options).unwrap());
    options.inputs = vec![directory.write_file("moved", generate_criteo_rows(100))];
    run_conversion(&options).unwrap();
    assert_eq!(stage_counter.stage_count.load(Ordering::Relaxed), 3);

    let unsplit = ConvertOptions { split: Some(SplitStrategy::None), ..options.clone() };
    assert_contains(
        &get_error_message(run_conversion(&unsplit)),
        &["option `split` was \"tail:90,10\", and is now \"none\""],
    );
    directory.write_file("moved", generate_criteo_rows(100) + "bad\trow\n");
    assert_contains(&get_error_message(run_conversion(&options)), &["made from", "rows, not"]);
    options.overwrite = true;
    assert_contains(&get_error_message(run_conversion(&options)), &["line 101"]);
    assert!(
        read_dataset_files(&Dataset::open(&output).unwrap()) == first,
        "invalid input must leave the earlier dataset unchanged"
    );
    directory.write_file("moved", generate_criteo_rows(50));
    assert_eq!(run_conversion(&options).unwrap().get_row_count(DatasetSplit::Train), 45);

    let notes = directory.write_file("mine/train/notes.txt", "keep");
    directory.write_file("mine/dataset.json", "{}");
    let user_directory = Location::from_path(directory.get_path("mine")).unwrap();
    assert_contains(
        &get_error_message(convert_dataset(&options, &user_directory, &ConvertResources::default(), &())),
        &["holds other files"],
    );
    assert_eq!(std::fs::read(notes).unwrap(), b"keep");
}

#[test]
fn corrupt_or_newer_dataset_is_rejected() {
    let directory = TestDirectory::new();
    let dataset = directory.convert_unsplit(generate_criteo_rows(500));
    let file = dataset.location().join("train/000000.parquet");
    let original = file.read().unwrap().to_vec();
    let mut flipped = original.clone();
    flipped[1000] ^= 1;
    for content in [flipped, original[..original.len() / 2].to_vec(), Vec::new()] {
        file.write(content).unwrap();
        assert_contains(
            &get_error_message(dataset.read_row_group_batches(
                &fit_features(&dataset),
                dataset.fetch_row_group(DatasetSplit::Train, 0),
                100,
            )),
            &["train/000000.parquet"],
        );
    }
    dataset.location().join("dataset.json").write("{\"format\": 3}").unwrap();
    assert_contains(&get_error_message(Dataset::open(dataset.location())), &["format 3", "format 2"]);
}

/// Made by `convert rows.csv --out dataset --columns columns.toml --split time:80,20`. Never regenerate it.
#[test]
fn format_2_dataset_with_every_role_opens_and_matches_a_new_conversion() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-2");
    let dataset = Dataset::open(&format!("{fixture}/dataset").parse().unwrap()).unwrap();
    let options = ConvertOptions {
        split: "time:80,20".parse().ok(),
        roles: ColumnRoles::from_schema(dataset.get_schema()),
        ..build_options(&[format!("{fixture}/rows.csv")])
    };
    let directory = TestDirectory::new();
    let converted = directory.convert_inputs(&options).unwrap();
    assert_eq!(converted.get_fingerprint(), dataset.get_fingerprint());
    assert_eq!(converted.get_schema(), dataset.get_schema());
    assert_eq!(converted.get_list_statistics(), dataset.get_list_statistics());
    assert_eq!(dataset.get_positive_rates(DatasetSplit::Train), [0.375, 0.5]);
    let [stored, new] = [&dataset, &converted]
        .map(|dataset| read_batches(dataset, &fit_features(dataset), DatasetSplit::Valid));
    assert_eq!(stored, new);
    let history = stored[0].fields.last().unwrap();
    assert_eq!((stored[0].labels.clone(), &history.list_offsets), (vec![1.0, 0.0, 0.0, 1.0], &vec![0, 3, 4]));
}

#[test]
fn format_1_dataset_opens_and_matches_a_new_conversion() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1");
    let dataset = Dataset::open(&format!("{fixture}/dataset").parse().unwrap()).unwrap();
    assert_eq!(read_first_vocabulary(&dataset), ["red", "a-long-colour", "blue"]);
    let valid = read_examples(&dataset, &fit_features(&dataset), DatasetSplit::Valid);
    assert_eq!(
        valid.iter().map(|row| (row.label, row.ids[0])).collect::<Vec<_>>(),
        [(1.0, 4), (0.0, OOV_ID)]
    );
    let options = ConvertOptions {
        split: "tail:80,20".parse().ok(),
        ..build_options(&[format!("{fixture}/rows.csv")])
    };
    let directory = TestDirectory::new();
    let converted = directory.convert_inputs(&options).unwrap();
    assert_eq!(converted.get_fingerprint(), dataset.get_fingerprint());
    assert!(dataset.get_number_statistics()[0].missing_count > 0);
    assert_eq!(fit_features(&converted).value_transforms(), fit_features(&dataset).value_transforms());
}

#[test]
fn option_missing_from_manifest_counts_as_its_default() {
    let directory = TestDirectory::new();
    let (output, options) = (
        directory.allocate_location(),
        build_options(&[directory.write_file("rows", generate_criteo_rows(100))]),
    );
    let stage_counter = StageCounter::default();
    let run_conversion = |options: &ConvertOptions| {
        convert_dataset(options, &output, &ConvertResources::default(), &stage_counter)
    };
    run_conversion(&options).unwrap();
    let manifest_file = output.join("dataset.json");
    let mut manifest: serde_json::Value = serde_json::from_slice(&manifest_file.read().unwrap()).unwrap();
    let keys = Vec::from_iter(manifest["origin"]["options"].as_object().unwrap().keys().cloned());
    let expected_keys = "--split,--split-seed,--label,--weight,--numeric,--categorical,--other-labels,--group,--list,\
                         --history,--vector,--time,--ignore,--decimal-comma,--separator,--names,--positive,\
                         --skip-bad-rows";
    assert_eq!(keys, split_names(expected_keys));
    for key in keys {
        manifest["origin"]["options"].as_object_mut().unwrap().remove(&key);
        manifest_file.write(manifest.to_string()).unwrap();
        run_conversion(&options).unwrap_or_else(|error| panic!("without {key}: {error:#}"));
    }
    assert_eq!(stage_counter.stage_count.load(Ordering::Relaxed), 3, "only the first call converts");
    let changed_options = ConvertOptions { decimal_comma: true, ..options };
    assert_contains(
        &get_error_message(run_conversion(&changed_options)),
        &["option `decimal_comma` was false, and is now true"],
    );
}
