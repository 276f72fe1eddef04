//! Merging a parent run's vocabularies with a new day's rows.

use super::*;

fn format_daily_rows(header: &str, keys: &str, x: f32) -> String {
    let format_cell = |name: &str, key: char| match name {
        "label" => "1".to_owned(),
        "x" => x.to_string(),
        "key" => key.to_string(),
        _ => "same".to_owned(),
    };
    let format_row =
        |key| header.split(',').map(|name| format_cell(name, key)).collect::<Vec<_>>().join(",") + "\n";
    format!("{header}\n") + &keys.chars().map(format_row).collect::<String>()
}

#[test]
fn merge_sums_counts_and_remaps_table_rows() {
    let directory = TestDirectory::new();
    let config = FeatureConfig { min_count: 2, max_ids: 3, ..FeatureConfig::default() };
    let monday = directory.convert_unsplit(format_daily_rows("label,x,key,other", "aaaabbbccd", 1.5));
    let (parent, parent_directory) =
        (Features::fit_to_dataset(&monday, &config).unwrap(), directory.allocate_location());
    parent.save_vocabularies(&monday, &parent_directory).unwrap();

    // The columns have moved, and `a` is in the validation rows alone.
    let valid = directory.write_file("valid", format_daily_rows("other,key,x,label", "abcdez", 1.5));
    let adjust_options = |options: &mut ConvertOptions| options.valid = vec![valid.clone()];
    let tuesday = directory
        .convert_content(format_daily_rows("other,key,x,label", "dddddbbe", 99.5), adjust_options)
        .unwrap();
    let merged_directory = directory.allocate_location();
    let (features, sources) =
        Features::merge_with_parent(&parent, &parent_directory, &tuesday, &config, &merged_directory)
            .unwrap();
    assert_eq!(read_kept_values(&features, &merged_directory), ["d", "b", "a"]);
    let new_row_ids = Vec::from_iter(sources.into_iter().flatten().map(|source| source.new_row_ids));
    assert_eq!(new_row_ids, [vec![MISSING_ID, OOV_ID, 4, 3, u32::MAX], vec![MISSING_ID, OOV_ID, 2]]);
    assert_eq!(features.value_transforms(), parent.value_transforms());

    let deserialized: Features = serde_json::from_str(&serde_json::to_string(&features).unwrap()).unwrap();
    let held_out = read_examples(&tuesday, &deserialized, DatasetSplit::Valid);
    assert_eq!(
        held_out.iter().map(|example| example.ids[0]).collect::<Vec<_>>(),
        [4, 3, OOV_ID, 2, OOV_ID, OOV_ID]
    );
    let copy_directory = directory.allocate_location();
    deserialized.save_vocabularies(&tuesday, &copy_directory).unwrap();
    assert_eq!(scoring::score_file(valid, &deserialized, &copy_directory, true, "").unwrap().0, held_out);

    // `c` and `e` had no table row, and their counts were kept.
    let wednesday = directory.convert_unsplit(format_daily_rows("label,x,key,other", "cccccee", 0.5));
    let (uncapped, last_directory) =
        (FeatureConfig { min_count: 3, ..FeatureConfig::default() }, directory.allocate_location());
    let (features, _) =
        Features::merge_with_parent(&deserialized, &copy_directory, &wednesday, &uncapped, &last_directory)
            .unwrap();
    assert_eq!(read_kept_values(&features, &last_directory), ["c", "d", "b", "a", "e"]);

    let narrower = directory.convert_unsplit(format_daily_rows("label,x,key", "ab", 0.5));
    let check_ignored =
        |names| narrower.get_schema().check_continuation(parent.schema(), &split_names(names));
    assert_contains(&get_error_message(check_ignored("")), &["option `ignore` other"]);
    check_ignored("other").unwrap();
}

#[test]
fn merge_keeps_literal_word_when_new_data_has_no_empty_cells() {
    let (directory, config) = (TestDirectory::new(), FeatureConfig::default());
    let monday = directory.convert_unsplit("label,region\n1,NA\n1,NA\n0,\n0,EU\n");
    let (parent_directory, merged_directory) = (directory.allocate_location(), directory.allocate_location());
    let parent = fit_features(&monday).save_vocabularies(&monday, &parent_directory).unwrap();
    let tuesday = directory.convert_unsplit("label,region\n1,NA\n");
    let (features, _) =
        Features::merge_with_parent(&parent, &parent_directory, &tuesday, &config, &merged_directory)
            .unwrap();
    assert_eq!(read_kept_values(&features, &merged_directory), ["NA", "EU"]);
    assert_eq!(read_examples(&tuesday, &features, DatasetSplit::Train)[0].ids, [FIRST_ID]);
}
