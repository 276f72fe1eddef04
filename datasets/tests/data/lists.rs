//! Lists and histories.

use arrow_array::ListArray;
use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::types::Int32Type;
use ferrofm_config::Config;
use ferrofm_core::FeatureKind;

use super::*;

/// Up to five of 30 tags.
fn generate_tags(row: u64) -> Vec<u64> {
    (0..sample_index(row, 0, 6)).map(|index| 10 + sample_index(row, 1 + index, 30)).collect()
}

fn join_entries(entries: &[u64], separator: &str, quote: &str) -> String {
    Vec::from_iter(entries.iter().map(|entry| format!("{quote}{entry}{quote}"))).join(separator)
}

/// Items drift upwards with the row, so that the last rows have some that training lacks.
fn generate_history(row: u64) -> Vec<u64> {
    (0..sample_index(row, 0, 40)).map(|index| row / 10 + sample_index(row, 1 + index, 3000)).collect()
}

/// A row's weight is its number plus one, and its item is `row / 10`.
fn format_history_rows(rows: std::ops::Range<u64>) -> Vec<u8> {
    format_csv("label,w,item,seen,tags", rows.end - rows.start, |index| {
        let row = rows.start + index;
        let lists =
            [generate_history(row), generate_tags(row)].map(|entries| join_entries(&entries, "|", ""));
        [sample_index(row, 99, 2), row + 1, row / 10]
            .map(|cell| cell.to_string())
            .into_iter()
            .chain(lists)
            .collect()
    })
}

fn declare_history(options: &mut ConvertOptions) {
    options.roles.weight = Some("w".into());
    options.roles.history.insert("seen".into(), "item".into());
}

/// For each example, the table ids that the field at `field_index` reads.
fn unpack_field(batches: &[MicroBatch], field_index: usize) -> Vec<Vec<u32>> {
    let examples = batches.iter().flat_map(|batch| (0..batch.example_count).map(move |index| (batch, index)));
    Vec::from_iter(examples.map(|(batch, index)| {
        let indices = batch.fields[field_index].get_example_indices(index);
        indices.iter().map(|&index| batch.ids[index as usize]).collect()
    }))
}

/// Maps a value of the first field to its table id.
fn load_id_lookup(features: &Features, vocabularies: &Location) -> impl Fn(&u64) -> u32 + use<> {
    let values = read_kept_values(features, vocabularies);
    let ids = std::collections::HashMap::<_, _>::from_iter(values.into_iter().zip(FIRST_ID..));
    move |value| ids.get(&value.to_string()).copied().unwrap_or(OOV_ID)
}

#[test]
fn every_spelling_of_a_list_is_inferred_and_gives_one_dataset() {
    let (directory, row_count) = (TestDirectory::new(), 500);
    let spellings = [
        ("", "|", "", ""),
        ("", ",", "", ""),
        ("", "; ", "", ""),
        ("[", ", ", "'", "]"),
        ("[", ",", "\"", "]"),
        ("[", " ", "", "]"),
    ];
    let mut files = Vec::from(spellings.map(|(opening, separator, quote, closing)| {
        format_column(row_count, |row| {
            format!("{opening}{}{closing}", join_entries(&generate_tags(row), separator, quote))
        })
    }));
    // A null list is empty, and a null entry is left out.
    let integers = (0..row_count)
        .map(generate_tags)
        .map(|tags| (!tags.is_empty()).then(|| tags.into_iter().map(|tag| Some(tag as i32)).chain([None])));
    files.push(encode_parquet_column(ListArray::from_iter_primitive::<Int32Type, _, _>(integers)));
    let mut strings = ListBuilder::new(StringBuilder::new());
    (0..row_count)
        .for_each(|row| strings.append_value(generate_tags(row).iter().map(|tag| Some(tag.to_string()))));
    files.push(encode_parquet_column(strings.finish()));

    let datasets =
        Vec::from_iter(files.iter().map(|content| directory.convert_content(content, |_| ()).unwrap()));
    let (first, features) = (&datasets[0], fit_features(&datasets[0]));
    assert_eq!(features.build_input_spec(4).features[0].kind, FeatureKind::IdList { table_index: 0 });
    assert!(datasets.iter().all(|dataset| dataset.get_fingerprint() == first.get_fingerprint()));

    // A model of a Parquet file scores every spelling.
    let look_up_id = load_id_lookup(&features, &first.location().join("vocabularies"));
    let expected =
        Vec::from_iter((0..row_count).map(|row| Vec::from_iter(generate_tags(row).iter().map(&look_up_id))));
    assert_eq!(unpack_field(&read_batches(first, &features, DatasetSplit::Valid), 0), expected[450..]);
    for content in &files {
        let batches = score_batches(&datasets[6], directory.write_file("new", content), false).unwrap();
        assert_eq!(unpack_field(&batches, 0), expected);
    }
}

#[test]
fn small_large_and_negative_integers_equal_their_text() {
    let directory = TestDirectory::new();
    let generate_list = |row: i32| [row % 3, i32::MAX - row % 5, -(row % 7)];
    let lists = (0..100).map(|row| Some(generate_list(row).map(Some)));
    let parquet = encode_parquet_column(ListArray::from_iter_primitive::<Int32Type, _, _>(lists));
    let text = format_column(100, |row| format!("{:?}", generate_list(row as i32)));
    let [from_parquet, from_text] = [parquet, text].map(|content| directory.convert_unsplit(content));
    assert_eq!(from_parquet.get_category_statistics()[0].distinct_count, 14);
    assert_eq!(from_parquet.get_fingerprint(), from_text.get_fingerprint());
}

#[test]
fn text_that_contains_a_separator_stays_one_category() {
    let directory = TestDirectory::new();
    let formats: [fn(u64, u64) -> String; _] = [
        |a, b| format!("City {a}, S{b}"),
        |a, b| format!("P{a}|P{b}"),
        |a, b| format!("Title {a}{}", [", The", "", ", A"][b as usize % 3]),
        |a, b| ["Home", &format!("Room {a}"), &format!("Shelf {b}")][..=a as usize % 3].join("|"),
        |a, b| format!("Mozilla/5.0 (X11; Linux {a}) (KHTML, like Gecko){}", ["", "; wv"][b as usize % 2]),
        |a, _| format!("[word{a}]"),
        |a, b| format!("[new] shoe {a}, size [{b}]"),
        |a, b| ["red", "dark red", "red dark blue"][(a + b) as usize % 3].into(),
        |a, b| format!("{{\"a\": {a}, \"b\": {b}}}"),
    ];
    for format_cell in formats {
        let content =
            format_column(500, |row| format_cell(sample_index(row, 0, 20), sample_index(row, 1, 20)));
        let dataset = directory.convert_unsplit(content);
        assert_eq!(dataset.get_schema().get_category_names(), ["x"], "{}", format_cell(1, 2));
    }
    let amounts = format_column(500, |row| format!("{},{:03}", 1 + row % 7, row % 11));
    assert_contains(
        &directory.get_conversion_error(amounts, |_| ()),
        &["formatted numbers", "option `list`"],
    );
}

#[test]
fn ids_that_do_not_recur_are_inferred_as_a_list() {
    let format_cell =
        |row| join_entries(&Vec::from_iter((0..row % 7).map(|index| 10_000 + 7 * row + index)), ",", "");
    assert_eq!(
        TestDirectory::new().convert_unsplit(format_column(500, format_cell)).get_schema().lists,
        ["x"]
    );
}

#[test]
fn history_shares_the_items_vocabulary_in_training_validation_and_scoring() {
    let (directory, row_count) = (TestDirectory::new(), 20_000);
    let dataset =
        Arc::new(directory.convert_content(format_history_rows(0..row_count), declare_history).unwrap());
    let mut config = Config::default();
    (config.train.batch_size, config.train.micro_batch_count, config.features.min_count) = (700, 1, 5);
    let features = Arc::new(Features::fit_to_dataset(&dataset, &config.features).unwrap());
    let spec = features.build_input_spec(4);
    assert_eq!(Vec::from_iter(spec.tables.iter().map(|table| &table.name)), ["item", "tags"]);
    assert_eq!(spec.features[2].kind, FeatureKind::History { table_index: 0, candidate_index: 0 });

    let vocabularies = dataset.location().join("vocabularies");
    let check_batches = |features: &Features, batches: &[MicroBatch], weight_scale: f64| {
        let look_up_id = load_id_lookup(features, &vocabularies);
        let weights = batches.iter().flat_map(|batch| &batch.weights);
        let rows =
            Vec::from_iter(weights.map(|&weight| (f64::from(weight) * weight_scale).round() as u64 - 1));
        let [items, tags, histories] = [0, 1, 2].map(|field_index| unpack_field(batches, field_index));
        for (index, &row) in rows.iter().enumerate() {
            assert_eq!(items[index], [look_up_id(&(row / 10))]);
            assert_eq!(tags[index].len(), generate_tags(row).len());
            assert_eq!(histories[index], Vec::from_iter(generate_history(row).iter().map(&look_up_id)));
        }
        assert!(histories.concat().contains(&OOV_ID));
        rows.len()
    };
    let mut reader = MicroBatchReader::new(dataset.clone(), features.clone(), &config, 0);
    let mut batch = MicroBatch::default();
    let batches = Vec::from_iter((0..count_steps_per_epoch(&dataset, &config)).map(|step| {
        reader.read_batch(step, &mut batch).unwrap();
        batch.clone()
    }));
    assert_eq!(check_batches(&features, &batches, dataset.get_mean_weight()), 18_000);
    assert_eq!(check_batches(&features, &read_batches(&dataset, &features, DatasetSplit::Valid), 1.0), 2000);
    let input = directory.write_file("new", format_history_rows(19_000..row_count));
    assert_eq!(
        check_batches(&fit_features(&dataset), &score_batches(&dataset, input, true).unwrap(), 1.0),
        1000
    );

    // A warm start maps the history's ids as it maps the item's.
    let next = directory.convert_content(format_history_rows(30_000..31_000), declare_history).unwrap();
    let merged_directory = directory.allocate_location();
    let (merged, _) =
        Features::merge_with_parent(&features, &vocabularies, &next, &config.features, &merged_directory)
            .unwrap();
    let look_up_id = load_id_lookup(&merged, &merged_directory);
    let expected = (30_900..31_000).map(|row| Vec::from_iter(generate_history(row).iter().map(&look_up_id)));
    assert_eq!(unpack_field(&read_batches(&next, &merged, DatasetSplit::Valid), 2), Vec::from_iter(expected));
}

#[test]
fn lists_do_not_depend_on_memory_or_threads() {
    let directory = TestDirectory::new();
    let mut options = build_options(&[directory.write_file("input", format_history_rows(0..6000))]);
    options.split = "random:70,20,10".parse().ok();
    declare_history(&mut options);
    let [small, large] = [(1 << 20, 3), (1 << 30, 1)].map(|(memory_limit, thread_count)| {
        let resources = ConvertResources { memory_limit, thread_count, scratch_directory: None };
        convert_dataset(&options, &directory.allocate_location(), &resources, &()).unwrap()
    });
    assert_eq!(small.get_fingerprint(), large.get_fingerprint());
    let entry_count: u64 = small.get_list_statistics()[1].entry_counts.iter().sum();
    assert_eq!(entry_count, (0..6000).map(|row| generate_history(row).len() as u64).sum::<u64>());
}

#[test]
fn invalid_list_is_a_bad_row() {
    let directory = TestDirectory::new();
    let convert_with_cell = |cell: String, max_bad_row_share| {
        let content =
            format_column(200, |row| if row == 7 { cell.clone() } else { format!("['t{}', 'u']", row % 5) });
        directory.convert_content(content, |options| options.max_bad_row_share = max_bad_row_share)
    };
    assert_eq!(convert_with_cell("a|".repeat(4096), None).unwrap().get_list_statistics()[0].max_len, 4096);
    for (cell, problem) in
        [("a|".repeat(4097), "4097 entries, and the limit is 4096"), ("['a, b]".into(), "is not a list")]
    {
        assert_contains(
            &get_error_message(convert_with_cell(cell.clone(), None)),
            &["line 9, column 2 (x)", problem],
        );
        let dataset = convert_with_cell(cell, Some(0.01)).unwrap();
        assert_eq!((dataset.get_skipped_row_count(), dataset.get_list_statistics()[0].max_len), (1, 2));
    }
}

#[test]
fn history_needs_a_categorical_item() {
    let message = TestDirectory::new().get_conversion_error(format_history_rows(0..50), |options| {
        declare_history(options);
        options.roles.numeric = split_names("item");
    });
    assert_contains(&message, &["history `seen`", "`item`, which must be categorical"]);
}
