//! Invalid input gives one error that names its location, and leaves no output.

use super::*;

/// Criteo's rows with one cell replaced. Lines and columns count from 1.
fn replace_cell(tsv: &str, line: usize, column: usize, cell: &str) -> String {
    let mut rows: Vec<Vec<_>> = tsv.lines().map(|row| row.split('\t').collect()).collect();
    rows[line - 1][column - 1] = cell;
    rows.iter().map(|row| row.join("\t") + "\n").collect()
}

#[test]
fn invalid_cell_error_names_file_line_and_column() {
    let (directory, tsv) = (TestDirectory::new(), generate_criteo_rows(50));
    for (line, column, cell, expected) in [
        (7, 3, "many", "input, line 7, column 3 (I2): `many` is not a number"),
        (1, 3, "inf", "line 1, column 3 (I2): `inf` is not a finite number"),
        (50, 1, "2", "line 50, column 1 (label): `2` is not a label"),
        (9, 1, "", "line 9, column 1 (label): an empty cell is not a label"),
        (20, 5, "1\t2", "line 20: expected 40 cells, found 41"),
        (1, 5, "1\t2", "line 1: expected 40 cells, found 41"),
        (50, 20, "\"open", "line 50: a quote opens a cell and is never closed"),
    ] {
        assert_contains(
            &directory.get_conversion_error(replace_cell(&tsv, line, column, cell), |_| ()),
            &[expected],
        );
    }
    assert_eq!(std::fs::read_dir(directory.get_path("")).unwrap().count(), 1, "only the input is left");
}

#[test]
fn line_numbers_count_titles_blank_lines_and_newlines_in_quotes() {
    let text = "My log\r\n\r\nlabel,a,b\r\n1,\"two\r\nlines\",x\r\n\r\n0,y,z\r\nmaybe,y,z\r\n";
    assert_contains(&TestDirectory::new().get_conversion_error(text, |_| ()), &["line 8, column 1"]);
}

#[test]
fn earliest_bad_row_is_reported_with_many_threads() {
    let directory = TestDirectory::new();
    let input = directory.write_file(
        "rows",
        replace_cell(&replace_cell(&generate_criteo_rows(2000), 1500, 1, "?"), 1234, 9, "?"),
    );
    let resources = ConvertResources { memory_limit: 1 << 20, thread_count: 4, scratch_directory: None };
    assert_contains(
        &get_error_message(convert_dataset(
            &build_options(&[input]),
            &directory.allocate_location(),
            &resources,
            &(),
        )),
        &["line 1234, column 9"],
    );
}

#[test]
fn skipped_rows_are_counted_and_do_not_affect_the_fingerprint() {
    let (directory, tsv) = (TestDirectory::new(), generate_criteo_rows(100));
    let malformed =
        replace_cell(&replace_cell(&replace_cell(&tsv, 3, 2, "x"), 3, 4, "y"), 95, 1, "x") + "1\t2\n";
    let dataset =
        directory.convert_content(malformed, |options| options.max_bad_row_share = Some(0.03)).unwrap();
    let valid_lines = tsv.split_inclusive('\n').enumerate().filter(|(row, _)| ![2, 94].contains(row));
    let clean =
        directory.convert_content(valid_lines.map(|(_, line)| line).collect::<String>(), |_| ()).unwrap();
    assert_eq!((dataset.get_skipped_row_count(), dataset.get_fingerprint()), (3, clean.get_fingerprint()));
}

#[test]
fn truncated_file_is_an_error_even_when_rows_may_be_skipped() {
    let (directory, tsv) = (TestDirectory::new(), generate_criteo_rows(12_000));
    let column = std::sync::Arc::new(arrow_array::Int32Array::from(vec![1, 0]));
    let compressed = [
        compress_gzip(&tsv),
        zstd::encode_all(tsv.as_bytes(), 1).unwrap(),
        input_formats::build_kaggle_archive(&tsv, ""),
        input_formats::build_zip(&[("rows.tsv", &tsv)]),
        input_formats::encode_parquet(vec![("label".into(), column)]),
    ];
    for content in compressed {
        for truncated_len in [content.len() / 2, content.len() - 3] {
            assert_contains(
                &directory.get_conversion_error(&content[..truncated_len], |options| {
                    options.max_bad_row_share = Some(1.0)
                }),
                &["input", "truncated"],
            );
        }
    }
}

#[test]
fn zip_member_with_a_wrong_checksum_is_an_error() {
    let mut archive = input_formats::build_zip(&[("rows.tsv", &generate_criteo_rows(50))]);
    let directory_entry = archive.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
    archive[directory_entry + 16] ^= 1;
    assert_contains(&TestDirectory::new().get_conversion_error(archive, |_| ()), &["input", "corrupt"]);
}

#[test]
fn unsupported_input_is_rejected_with_its_reason() {
    let directory = TestDirectory::new();
    let unlabelled: String =
        generate_criteo_rows(20).lines().map(|line| format!("{}\n", &line[2..])).collect();
    let long = "x".repeat(3 << 20);
    let cases: Vec<(Vec<u8>, &str)> = vec![
        ("[\n  {\"label\": 1}\n]\n".into(), "not one object on each line"),
        ("{\n  \"label\": 1\n}\n".into(), "not one object on each line"),
        (b"PK\x03\x04rest".into(), "truncated"),
        (input_formats::build_zip(&[("[Content_Types].xml", "")]), "Excel"),
        (input_formats::build_zip(&[("a.csv", "label"), ("b.csv", "label")]), "the files a.csv, b.csv"),
        (vec![0, 1, 2, 3], "not UTF-8 text"),
        (b"label,city\n1,Z\xfcrich\n".into(), "line 2, column 2 (city): `Z\u{fffd}rich` is not UTF-8"),
        (Vec::new(), "empty"),
        ("label,a\n".into(), "no rows"),
        ("label~a~b\n1~x~y\n".into(), "option `separator`"),
        (unlabelled.into(), "no label"),
        ("label,a\n1,x\n0,y\n-1,z\n".into(), "both -1 and 0"),
        ("label,a,a\n1,x,y\n".into(), "2 columns are named `a`"),
        (long.clone().into(), "line 1 is longer than the limit of 1 MiB"),
        (format!("label,a\n1,x\n0,{long}\n").into(), "limit of 1 MiB"),
        (("a,".repeat(5000) + "label\n").into(), "5001 columns, and the limit is 4096"),
    ];
    for (content, expected) in cases {
        assert_contains(&directory.get_conversion_error(content, |_| ()), &[expected]);
    }
    for missing in ["absent.csv", "absent*.csv"] {
        let input = directory.get_path(missing).display().to_string();
        assert_contains(
            &get_error_message(directory.convert_inputs(&build_options(&[input]))),
            &[missing, "no such file"],
        );
    }
}
