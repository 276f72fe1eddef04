//! JSON lines, libsvm, libffm and `name:value` pairs give the dataset of the table that they stand for.

use super::input_options::score_text;
use super::*;

/// Asserts that `text` converts and scores as the CSV `table` does, and returns its dataset.
#[track_caller]
fn assert_equals_table(directory: &TestDirectory, text: &str, table: &str, categorical: &str) -> Dataset {
    let dataset = directory.convert_unsplit(text);
    let expected = directory.convert_content(table, |options| {
        (options.split, options.roles.categorical) = (Some(SplitStrategy::None), split_names(categorical))
    });
    let expected = expected.unwrap();
    assert_eq!(dataset.get_fingerprint(), expected.get_fingerprint(), "{:?}", dataset.get_schema());
    assert_eq!(
        score_text(directory, &dataset, text, true).unwrap(),
        score_text(directory, &expected, table, true).unwrap()
    );
    dataset
}

#[test]
fn json_objects_become_dotted_columns() {
    let text = r#"{"click": true, "item": {"price": 0.5, "brand": {"name": "Z\u00fcrich \"a\""}}, "shop": "s1"}

{"shop": null, "item": null, "click": false}
{"click": false, "item": {"price": NaN, "brand": {"name": "NaN's, b"}}, "shop": "s2"}
"#;
    let table =
        "click,item.price,item.brand.name,shop\n1,0.5,\"Zürich \"\"a\"\"\",s1\n0,,,\n0,,\"NaN's, b\",s2\n";
    let directory = TestDirectory::new();
    assert_equals_table(&directory, text, table, "");
    assert_equals_table(
        &directory,
        &format!("\u{feff}// Exported today\r\n{}", text.replace('\n', "\r\n")),
        table,
        "",
    );
}

#[test]
fn absent_slot_is_missing_in_training_and_in_scoring() {
    let (directory, table) = (TestDirectory::new(), "label,price,ad\n1,0.5,a:1\n0,,b\n0,2.5,\n");
    assert_equals_table(&directory, "1\tprice:0.5\tad:a:1\n0\tad:b\n0\tprice:2.5\n", table, "");
    let dataset = assert_equals_table(
        &directory,
        "label:1 price:0.5 ad:a:1\nad:b label:0\nlabel:0 price:2.5\n",
        table,
        "",
    );
    assert_eq!(
        score_text(&directory, &dataset, "ad:b\n", false).unwrap(),
        score_text(&directory, &dataset, "price,ad\n,b\n", false).unwrap()
    );
    assert_contains(
        &get_error_message(score_text(&directory, &dataset, "{\"x\": 1}\n", false)),
        &["the columns are x"],
    );
}

#[test]
fn scored_lines_may_lack_the_weight() {
    let directory = TestDirectory::new();
    let dataset = directory
        .convert_content("1 ad:a w:2\n0 ad:b w:3\n", |options| options.roles.weight = Some("w".into()));
    assert_eq!(score_text(&directory, &dataset.unwrap(), "1 ad:a\n", true).unwrap()[0].weight, Some(1.0));
}

#[test]
fn key_that_first_occurs_late_is_a_column() {
    let text = "click:0 ad:a-name-of-some-length\n".repeat(70_000) + "click:1 ad:b bid:0.5\n";
    assert_eq!(TestDirectory::new().convert_unsplit(text).get_schema().numeric, ["bid"]);
}

#[test]
fn numbered_fields_give_their_indices_and_any_values_that_vary() {
    let directory = TestDirectory::new();
    assert_equals_table(
        &directory,
        "1 0:3:1 2:7:0.5 5:10:2\n0 5:11:3.5 2:7:1.5\n0 0:4:1\n",
        "label,field0,field2_value,field5,field5_value\n1,3,0.5,10,2.0\n0,,1.5,11,3.5\n0,4,,,\n",
        "field0,field5",
    );
    let dataset = assert_equals_table(
        &directory,
        "# A comment\n+1 3:1 9:0.5 # another\n-1 4:1 9:1.5 \n",
        "label,field1,field2_value\n1,3,0.5\n0,4,1.5\n",
        "field1",
    );
    assert_contains(
        &get_error_message(score_text(&directory, &dataset, "1 3:1 9:2\n0 9:1\n1 3:1 9:2\n", true)),
        &["line 2", "expected 2 entries"],
    );
}

#[test]
fn arrays_repeated_keys_and_ragged_libsvm_are_lists() {
    let directory = TestDirectory::new();
    let table = "label,features\n1,\"[\"\"3\"\",\"\"9\"\"]\"\n0,\"[\"\"4\"\"]\"\n0,\n";
    for text in [
        "1 3:1 9:1\n0 4:1\n0\n",
        "1 features:3 features:9\n0 features:4\n0\n",
        "{\"label\":1,\"features\":[\"3\",\"9\"]}\n{\"label\":0,\"features\":[\"\\u0034\"]}\n{\"label\":0}\n",
    ] {
        assert_equals_table(&directory, text, table, "");
    }
    let text = "{\"label\":1,\"a\":[{\"b\":3},{\"b\":9}]}\n{\"label\":0,\"a\":[{\"b\":4}]}\n{\"label\":0}\n";
    assert_equals_table(&directory, text, &table.replace("features", "a.b"), "");
}

#[test]
fn malformed_line_is_a_bad_row() {
    let directory = TestDirectory::new();
    let deep = format!("{}1{}", "{\"a\":".repeat(20), "}".repeat(20));
    for (line, bad_line, problem) in [
        ("{\"label\": 1, \"a\": \"x\"}", "{\"label\": 1, \"b\": \"x", "invalid JSON"),
        ("{\"label\": 1, \"a\": \"x\"}", &deep, "limit of 16"),
        ("1 0:3:1", "1 0:3", "expected field:index:value, found `0:3`"),
        ("1 3:1", "1 3:x", "expected index:value, found `3:x`"),
        ("1 a:x", "1 b:x y", "expected name:value, found `y`"),
    ] {
        let text = format!("{line}\n\n{line}\n{bad_line}\n");
        assert_contains(&directory.get_conversion_error(&text, |_| ()), &["input, line 4", problem]);
        let dataset =
            directory.convert_content(&text, |options| options.max_bad_row_share = Some(0.5)).unwrap();
        assert_eq!((dataset.get_skipped_row_count(), dataset.get_schema().source_columns.len()), (1, 2));
    }
    let many_keys = String::from_iter((0..5000).map(|index| format!("1 key{index}:x\n")));
    assert_contains(&directory.get_conversion_error(many_keys, |_| ()), &["limit of 4096 columns"]);
}
