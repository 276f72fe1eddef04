//! Separators, escapes, column names and label words, in conversion and in scoring.

use super::*;

const PLAIN: &str = "label,price,shop\n1,0.5,a\n0,1.5,b\n0,2.5,a\n0,,c\n";

fn convert_with_format(directory: &TestDirectory, text: &str, input_format: InputFormat) -> Result<Dataset> {
    directory.convert_content(text, |options| {
        (options.split, options.input_format) = (Some(SplitStrategy::None), input_format)
    })
}

/// Scores `text` with the features of `dataset`, as a run stores them.
pub fn score_text(
    directory: &TestDirectory,
    dataset: &Dataset,
    text: &str,
    requires_labels: bool,
) -> Result<Vec<Example>> {
    let features = serde_json::from_str(&serde_json::to_string(&fit_features(dataset))?)?;
    let (input, vocabularies) =
        (directory.write_file("scored", text), dataset.location().join("vocabularies"));
    Ok(scoring::score_file(input, &features, &vocabularies, requires_labels, "")?.0)
}

fn remove_first_column(text: &str, separator: &str) -> String {
    text.split_inclusive('\n').map(|line| line.split_once(separator).unwrap().1).collect()
}

#[test]
fn separator_names_and_positive_label_are_stored_for_scoring() {
    let directory = TestDirectory::new();
    let plain = directory.convert_unsplit(PLAIN);
    let [labelled, unlabelled] =
        [true, false].map(|requires_labels| score_text(&directory, &plain, PLAIN, requires_labels).unwrap());
    for separator in ["~", "<>", "¦", " | "] {
        let text = ">50K,0.5,a\n<=50K,1.5,b\n<=50K,2.5,a\n<=50K,,c\n".replace(',', separator);
        let format = InputFormat {
            separator: Some(separator.into()),
            column_names: split_names("label,price,shop"),
            positive_label: Some(">50K".into()),
            ..InputFormat::default()
        };
        let dataset = convert_with_format(&directory, &text, format).unwrap();
        assert_eq!(dataset.get_fingerprint(), plain.get_fingerprint(), "{separator}");
        assert_eq!(score_text(&directory, &dataset, &text, true).unwrap(), labelled);
        assert_eq!(score_text(&directory, &dataset, PLAIN, true).unwrap(), labelled);
        assert_eq!(
            score_text(&directory, &dataset, &remove_first_column(&text, separator), false).unwrap(),
            unlabelled
        );
        assert_contains(
            &get_error_message(score_text(&directory, &dataset, &text.replace(">50K", ">50K."), true)),
            &["line 1", "`>50K.` is not a label: `>50K` or `<=50K`"],
        );
    }
}

#[test]
fn two_label_words_require_the_positive_one() {
    let (directory, text) = (TestDirectory::new(), "label,shop\nskip,a\nbuy it,b\nskip,a\n");
    assert_contains(
        &directory.get_conversion_error(text, |_| ()),
        &["`skip` and `buy it`", "option `positive` 'buy it'"],
    );
    let convert_text = |text, positive: &str| {
        convert_with_format(
            &directory,
            text,
            InputFormat { positive_label: Some(positive.into()), ..Default::default() },
        )
    };
    assert_contains(&get_error_message(convert_text(text, "buy")), &["has the labels skip, buy it"]);
    let expected = directory.convert_unsplit("label,shop\n0,a\n1,b\n0,a\n");
    for (text, positive) in
        [(text, "Buy it"), ("label,shop\n1,a\n2.0,b\n1,a\n", "2"), ("label,shop\n1,a\n0,b\n1,a\n", "0")]
    {
        assert_eq!(convert_text(text, positive).unwrap().get_fingerprint(), expected.get_fingerprint());
    }

    // The first file has no negative row.
    let inputs = [("a", "label,shop\nbuy,a\n"), ("b", text)]
        .map(|(name, text)| directory.write_file(name, text.replace(" it", "")));
    let mut options = build_options(&inputs);
    options.input_format.positive_label = Some("buy".into());
    let dataset = directory.convert_inputs(&options).unwrap();
    assert_eq!(dataset.get_schema().input_format.negative_label.as_deref(), Some("skip"));
}

#[test]
fn names_must_fit_a_table_without_its_own() {
    let directory = TestDirectory::new();
    let convert_text = |text, names| {
        convert_with_format(
            &directory,
            text,
            InputFormat { column_names: split_names(names), ..Default::default() },
        )
    };
    assert_contains(&get_error_message(convert_text(PLAIN, "y,a,b")), &["has its own: label, price, shop"]);
    assert_contains(&get_error_message(convert_text("1,x,z\n", "y,a,b,c,d")), &["3 columns", "has 5"]);
    let expected = directory.convert_unsplit("y,shop\n1,a\n0,b\n");
    for text in ["Y,a\nN,b\n", "_c0,_c1\n1,a\n0,b\n", "shop,y\na,1\nb,0\n"] {
        assert_eq!(
            convert_text(text, "y,shop").unwrap().get_fingerprint(),
            expected.get_fingerprint(),
            "{text}"
        );
    }
}

#[test]
fn generated_headers_mean_positions() {
    let (directory, rows) = (TestDirectory::new(), PLAIN.split_once('\n').unwrap().1);
    let dataset = directory.convert_unsplit(PLAIN);
    let expected = score_text(&directory, &dataset, PLAIN, true).unwrap();
    for header in
        ["_c0,_c1,_c2", "_1,_2,_3", "0,1,2", "column0,column1,column2", "column_1,column_2,column_3"]
    {
        assert_eq!(
            score_text(&directory, &dataset, &format!("{header}\n{rows}"), true).unwrap(),
            expected,
            "{header}"
        );
    }
    let named = directory
        .convert_content(format!("_c0,_c1,_c2\n{rows}"), |options| options.roles.label = Some("_c0".into()));
    assert_eq!(named.unwrap().get_schema().categorical, ["_c2"]);
    // Among integers, this is a row.
    let integers = directory.convert_unsplit("label,a,b\n1,0.5,0.5\n");
    assert_eq!(score_text(&directory, &integers, "0,1,2\n1,4,4\n", true).unwrap().len(), 2);
}

#[test]
fn quoted_cell_keeps_a_long_separator() {
    let directory = TestDirectory::new();
    let dataset = directory.convert_unsplit("label::\"a::b\"\n1::\"x::y\"\n0::\"x::y\"\n0::x:y\n");
    assert_eq!(dataset.get_schema().categorical, ["a::b"]);
    assert_eq!(read_first_vocabulary(&dataset), ["x::y", "x:y"]);
}

#[test]
fn backslash_escapes_equal_doubled_quotes_at_any_block_size() {
    let directory = TestDirectory::new();
    let spellings = [
        (r#""\"b\", c""#, r#""""b"", c""#),
        (r#""5\"""#, r#""5""""#),
        ("\"two\n\\\"lines\\\"\"", "\"two\n\"\"lines\"\"\""),
        (r#""a\\ \"b""#, r#""a\ ""b""#),
        (r#""C:\""#, r"C:\"),
        ("plain", "plain"),
    ];
    // The first escape is beyond the lines from which the layout is detected.
    let format_rows = |get_cell: fn((&'static str, &'static str)) -> &'static str| {
        let get_spelling = |row: usize| spellings[if row < 300 { 5 } else { row % 6 }];
        let rows =
            (0..6000).map(|row| format!("{},{},k{}\n", row / 7 % 2, get_cell(get_spelling(row)), row % 5));
        "label,a,b\n".to_owned() + &String::from_iter(rows)
    };
    let expected = directory.convert_content(format_rows(|(_, standard)| standard), |_| ()).unwrap();
    assert_eq!(read_first_vocabulary(&expected).len(), spellings.len());
    let options = build_options(&[directory.write_file("spark", format_rows(|(escaped, _)| escaped))]);
    for memory_limit in [1 << 17, 1 << 30] {
        let resources = ConvertResources { memory_limit, ..ConvertResources::default() };
        let dataset = convert_dataset(&options, &directory.allocate_location(), &resources, &()).unwrap();
        assert_eq!(dataset.get_fingerprint(), expected.get_fingerprint());
    }
}
