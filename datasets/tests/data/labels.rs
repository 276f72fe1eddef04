//! Several labels, and groups.

use super::*;

/// `click` is missing in every fifth row. `like` is written as -1 and 1, and is missing in every other row.
fn format_rows(header: &str) -> Vec<u8> {
    format_csv(header, 200, |row| {
        let format_cell = |name| match name {
            "click" => ["0", "1", "0", "0", ""][row as usize % 5].into(),
            "like" => ["-1", "NULL", "1", ""][row as usize % 4].into(),
            "user" => (row % 7).to_string(),
            _ => format!("s{}", row % 3),
        };
        header.split(',').map(format_cell).collect()
    })
}

fn declare_labels(options: &mut ConvertOptions) {
    options.split = "tail:50,50".parse().ok();
    (options.roles.label, options.roles.other_labels) = (Some("click".into()), split_names("like"));
    options.roles.group = Some("user".into());
}

fn format_labels(batch: &MicroBatch) -> String {
    batch.labels.iter().map(|label| format!("{label}").replace("NaN", "-")).collect()
}

#[test]
fn missing_labels_are_nan_and_groups_agree_between_validation_and_scoring() {
    let directory = TestDirectory::new();
    let dataset = directory.convert_content(format_rows("like,user,click,shop"), declare_labels).unwrap();
    assert_eq!(dataset.get_positive_rates(DatasetSplit::Train), [0.25, 0.5]);
    assert_eq!(dataset.get_labelled_row_counts(DatasetSplit::Train), [80, 50]);
    let features = fit_features(&dataset);
    let spec = features.build_input_spec(4);
    assert_eq!((spec.labels, spec.group), (split_names("click,like"), Some("user".into())));
    assert_eq!(dataset.get_schema().categorical, ["shop", "user"]);

    let stored = read_batches(&dataset, &features, DatasetSplit::Valid).remove(0);
    assert_eq!(format_labels(&stored), "0100-".repeat(20) + &"0-1-".repeat(25));
    assert_eq!(stored.group_ids[..93], stored.group_ids[7..]);
    assert_eq!(std::collections::BTreeSet::from_iter(&stored.group_ids).len(), 7);

    let score_rows = |header, requires_labels| {
        score_batches(&dataset, directory.write_file("new", format_rows(header)), requires_labels)
            .unwrap()
            .remove(1)
    };
    let scored = score_rows("shop,click,like,user", true);
    assert_eq!((format_labels(&scored), scored.group_ids), (format_labels(&stored), stored.group_ids));
    assert_eq!(format_labels(&score_rows("shop,click,user", true)), "0100-".repeat(20) + &"-".repeat(100));
    assert!(score_rows("shop,user", false).group_ids.is_empty());
}

#[test]
fn ignored_group_is_no_feature_and_is_optional_in_scoring() {
    let directory = TestDirectory::new();
    let dataset = directory.convert_content(format_rows("like,user,click,shop"), |options| {
        declare_labels(options);
        options.roles.ignore = split_names("user");
    });
    let dataset = dataset.unwrap();
    assert_eq!(dataset.get_schema().categorical, ["shop"]);
    assert_eq!(read_batches(&dataset, &fit_features(&dataset), DatasetSplit::Valid)[0].group_ids.len(), 100);
    let input = directory.write_file("new", format_rows("click,like,shop"));
    assert!(score_batches(&dataset, input, true).unwrap()[0].group_ids.is_empty());
}

#[test]
fn invalid_labels_are_rejected() {
    let directory = TestDirectory::new();
    let get_error =
        |rows: &str| directory.get_conversion_error(format!("click,like,user\n{rows}"), declare_labels);
    assert_contains(&get_error("1,-1,a\n0,0,b\n"), &["both -1 and 0"]);
    assert_contains(&get_error("1,,a\n0,1,b\n"), &["label like is missing in every training row"]);
    assert_contains(&get_error("1,1,a\n0,2,b\n"), &["line 3, column 2 (like)", "is not a label"]);

    let dataset = directory.convert_content(format_rows("like,user,click,shop"), declare_labels).unwrap();
    let config = FeatureConfig { negative_sampling_rate: 0.5, ..FeatureConfig::default() };
    assert_contains(
        &get_error_message(Features::fit_to_dataset(&dataset, &config)),
        &["needs a single label"],
    );
}
