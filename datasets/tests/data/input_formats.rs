//! The same rows give the same dataset in every input format.

use std::io::Write;
use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef, BinaryArray, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray,
    StructArray, TimestampMicrosecondArray, UInt64Array,
};
use arrow_schema::Field;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::*;

pub fn encode_parquet(columns: Vec<(String, ArrayRef)>) -> Vec<u8> {
    encode_compressed_parquet(columns, Compression::UNCOMPRESSED)
}

fn encode_compressed_parquet(columns: Vec<(String, ArrayRef)>, compression: Compression) -> Vec<u8> {
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let properties = WriterProperties::builder().set_compression(compression).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

fn encode_criteo_parquet(tsv: &str, get_name: impl Fn(usize) -> String, is_typed: bool) -> Vec<u8> {
    let build_column = |column_index: usize| -> ArrayRef {
        let cells = tsv.lines().map(|line| line.split('\t').nth(column_index).unwrap());
        match column_index {
            0 if is_typed => Arc::new(cells.map(|cell| Some(cell == "1")).collect::<BooleanArray>()),
            1..7 if is_typed => Arc::new(cells.map(|cell| cell.parse().ok()).collect::<Int64Array>()),
            7..14 if is_typed => Arc::new(cells.map(|cell| cell.parse().ok()).collect::<Float64Array>()),
            _ => Arc::new(
                cells
                    .map(|cell| Some(cell).filter(|cell| !is_typed || !cell.is_empty()))
                    .collect::<StringArray>(),
            ),
        }
    };
    encode_parquet((0..40).map(|column_index| (get_name(column_index), build_column(column_index))).collect())
}

pub fn build_kaggle_archive(train: &str, test: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in [("readme.txt", "Terms of use\n"), ("test.txt", test), ("train.txt", train)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, content.as_bytes()).unwrap();
    }
    compress_gzip(archive.into_inner().unwrap())
}

pub fn build_zip(members: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, content) in members {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(content.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

/// Rewrites each cell, given its column.
fn rewrite_cells(tsv: &str, rewrite_cell: impl Fn(usize, &str) -> String) -> String {
    let rewrite_line = |line: &str| {
        line.split('\t')
            .enumerate()
            .map(|(column_index, text)| rewrite_cell(column_index, text))
            .collect::<Vec<_>>()
    };
    tsv.lines().map(|text| rewrite_line(text).join(",") + "\n").collect()
}

#[test]
fn every_criteo_encoding_gives_the_same_dataset_without_options() {
    let (directory, tsv) = (TestDirectory::new(), generate_criteo_rows(300));
    let (header, headerless_csv) = (format_criteo_header(","), tsv.replace('\t', ","));
    let csv = header.clone() + &headerless_csv;
    let add_id_column = |name: &str| {
        let rows = headerless_csv.lines().enumerate().map(|(row, line)| format!("{row},{line}\n"));
        format!("{name},{header}") + &rows.collect::<String>()
    };
    let replace_empty =
        |cell: &str, empty: &str| if cell.is_empty() { empty.to_owned() } else { cell.to_owned() };
    let format_as_float = |column_index, cell: &str| {
        if column_index < 14 && !cell.is_empty() { format!("{cell}.0") } else { cell.into() }
    };
    let respell_labels = |negative: &str, positive: &str| {
        rewrite_cells(&tsv, |column_index, cell| {
            if column_index > 0 {
                cell
            } else if cell == "1" {
                positive
            } else {
                negative
            }
            .to_owned()
        })
    };
    let get_column_name = |column_index| header.trim().split(',').nth(column_index).unwrap().to_owned();
    let reverse_columns = |line: &str| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n";
    let (first_half, second_half) = tsv.split_at(tsv.len() / 2);

    let encodings: Vec<(&str, Vec<u8>)> = vec![
        ("commas, no header, CRLF", headerless_csv.replace('\n', "\r\n").into()),
        ("header", csv.clone().into()),
        ("tabs and a header", (format_criteo_header("\t") + &tsv).into()),
        ("Kaggle's ids", add_id_column("Id").replace("label", "Label").replace('\n', "\r\n").into()),
        ("pandas' index", add_id_column("").into()),
        (
            "pandas' numbers for names",
            (Vec::from_iter((0..40).map(|n| n.to_string())).join(",") + "\n" + &headerless_csv).into(),
        ),
        ("floats", (header.clone() + &rewrite_cells(&tsv, format_as_float)).into()),
        (
            "NULL and NaN",
            rewrite_cells(&tsv, |column_index, cell| {
                replace_empty(cell, if column_index < 14 { "NaN" } else { "NULL" })
            })
            .into(),
        ),
        ("padded", rewrite_cells(&tsv, |_, cell| format!(" {cell} ")).into()),
        ("quoted, CRLF", rewrite_cells(&tsv, |_, cell| format!("\"{cell}\"")).replace('\n', "\r\n").into()),
        ("-1 and 1", respell_labels("-1", "1").into()),
        ("True and False", respell_labels("False", "True").into()),
        ("yes and no", respell_labels("No", "yes").into()),
        ("Y and N", respell_labels("N", "Y").into()),
        ("spaces", csv.replace(',', " ").into()),
        ("two colons", csv.replace(',', "::").into()),
        ("Hive's separator", tsv.replace('\t', "\x01").into()),
        ("zip", build_zip(&[("__MACOSX/._rows.csv", "\0"), ("README.txt", "Terms"), ("day/rows.csv", &csv)])),
        ("Kaggle's zip", build_zip(&[("test.csv", "a,b"), ("train.csv", &csv)])),
        ("semicolons", csv.replace(',', ";").into()),
        ("bars", csv.replace(',', "|").into()),
        ("lower case", csv.to_lowercase().into()),
        ("columns reversed", csv.lines().map(reverse_columns).collect::<String>().into()),
        ("byte-order mark", format!("\u{feff}{csv}").into()),
        ("UTF-16", format!("\u{feff}{csv}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("carriage returns alone", csv.replace('\n', "\r").into()),
        ("blank lines", format!("\n{}", csv.replace('\n', "\n\n  \n")).into()),
        ("empty rows", format!("{csv}{}\n", ",".repeat(39)).into()),
        ("a title", format!("Clicks, first week\n\n{csv}").into()),
        ("a padded title", format!("Clicks{}\n{csv}", ",".repeat(39)).into()),
        ("a delimiter ends each line", tsv.replace('\n', "\t\n").into()),
        ("no last newline", tsv.trim_end_matches('\n').into()),
        ("gzip", compress_gzip(&tsv)),
        ("two gzip members", [compress_gzip(first_half), compress_gzip(second_half)].concat()),
        ("zstd", zstd::encode_all(csv.as_bytes(), 1).unwrap()),
        ("dac.tar.gz", build_kaggle_archive(&tsv, "")),
        ("Spark's strings", encode_criteo_parquet(&tsv, get_column_name, false)),
        ("Spark's names", encode_criteo_parquet(&tsv, |column_index| format!("_c{column_index}"), false)),
        ("typed Parquet", encode_criteo_parquet(&tsv, get_column_name, true)),
    ];
    let reference = directory.convert_content(&tsv, |_| ()).unwrap();
    assert_eq!(
        [DatasetSplit::Train, DatasetSplit::Valid].map(|split| reference.get_row_count(split)),
        [270, 30]
    );
    for (encoding, content) in encodings {
        let dataset = directory
            .convert_content(content, |_| ())
            .unwrap_or_else(|error| panic!("{encoding}: {error:#}"));
        assert_eq!(dataset.get_fingerprint(), reference.get_fingerprint(), "{encoding}");
        assert_eq!(dataset.get_number_statistics(), reference.get_number_statistics(), "{encoding}");
    }

    let filled = directory
        .convert_content(
            rewrite_cells(&tsv, |column_index, cell| replace_empty(cell, ["0", "0.0"][column_index % 2])),
            |_| (),
        )
        .unwrap();
    assert_eq!((filled.get_schema().numeric.len(), filled.get_schema().categorical.len()), (13, 26));
    assert!(filled.get_category_statistics().iter().all(|column| column.missing_count == 0));
    assert_ne!(filled.get_fingerprint(), reference.get_fingerprint());
}

#[test]
fn files_directories_and_globs_are_read_in_natural_order() {
    let (directory, tsv) = (TestDirectory::new(), generate_criteo_rows(120));
    let lines: Vec<_> = tsv.split_inclusive('\n').collect();
    let days = lines
        .chunks(10)
        .enumerate()
        .map(|(day, rows)| directory.write_file(&format!("days/day_{day}"), compress_gzip(rows.concat())));
    let days: Vec<_> = days.collect();
    for ignored_name in ["_SUCCESS", ".day_0.crc", "README.md"] {
        directory.write_file(&format!("days/{ignored_name}"), "not data");
    }
    directory.write_file("days/day_99", "");
    let reference = directory.convert_content(&tsv, |_| ()).unwrap();
    let list_inputs = |name| vec![directory.get_path(name).display().to_string()];
    for inputs in [days, list_inputs("days"), list_inputs("days/day_*")] {
        assert_eq!(
            directory.convert_inputs(&build_options(&inputs)).unwrap().get_fingerprint(),
            reference.get_fingerprint()
        );
    }
}

#[test]
fn category_is_kept_verbatim_except_for_a_zero_fraction() {
    let cells =
        ["00000123", "123", "1e500000", "1e500001", "588", "588.0", "588.00", "1.10", "1.1", "0588.0"];
    let long = ["18446744073709551614", "18446744073709551615", "Zürich", "NULL", ""];
    let rows: String = cells.iter().chain(&long).map(|cell| format!("1,{cell}\n")).collect();
    let directory = TestDirectory::new();
    let dataset = directory.convert_unsplit(format!("label,key\n{rows}"));
    let mut values = read_first_vocabulary(&dataset);
    assert_eq!(values.remove(0), "588");
    values.sort();
    let expected = "00000123,0588.0,1.1,1.10,123,18446744073709551614,18446744073709551615,1e500000,1e500001,NULL,Zürich";
    assert_eq!(values, split_names(expected));
    assert_eq!(dataset.get_category_statistics()[0].missing_count, 1);
}

#[test]
fn typed_parquet_gives_the_same_ids_as_text() {
    let directory = TestDirectory::new();
    let columns: [(&str, ArrayRef); 4] = [
        ("label", Arc::new(Float64Array::from(vec![1.0, 0.0, 0.0]))),
        ("user", Arc::new(UInt64Array::from(vec![Some(u64::MAX), Some(0), None]))),
        ("item", Arc::new(Float64Array::from(vec![588.0, f64::NAN, -3.0]))),
        ("flag", Arc::new(BooleanArray::from(vec![Some(true), None, Some(false)]))),
    ];
    let typed = encode_parquet(columns.map(|(name, array)| (name.to_owned(), array)).into());
    let text = "label,user,item,flag\n1,18446744073709551615,588,True\n0,0,,\n0,,-3,False\n";
    let [typed, text] = [typed, text.into()].map(|content| {
        directory
            .convert_content(content, |options| options.roles.categorical = split_names("user,item,flag"))
            .unwrap()
    });
    assert_eq!(typed.get_fingerprint(), text.get_fingerprint());
}

#[test]
fn parquet_structs_binary_values_and_infinities_equal_their_text() {
    let build_struct = |members: Vec<(&str, ArrayRef)>, is_valid: [bool; 3]| -> ArrayRef {
        let fields = members
            .iter()
            .map(|(name, array)| Field::new(*name, array.data_type().clone(), array.is_nullable()));
        let fields = Vec::from_iter(fields).into();
        let arrays = members.into_iter().map(|(_, array)| array).collect();
        Arc::new(StructArray::new(fields, arrays, Some(is_valid.to_vec().into())))
    };
    let prices = Arc::new(Float64Array::from(vec![f64::INFINITY, 0.5, f64::NEG_INFINITY]));
    let brand =
        build_struct(vec![("name", Arc::new(StringArray::from(vec!["x", "y", "z"])))], [true, false, true]);
    let item = build_struct(vec![("price", prices), ("brand", brand)], [true; 3]);
    let user =
        build_struct(vec![("age", Arc::new(Float64Array::from(vec![1.5, 2.5, 3.5])))], [true, true, false]);
    let columns: [(&str, ArrayRef); 4] = [
        ("item", item),
        ("key", Arc::new(BinaryArray::from(vec![&b"text"[..], b"\xff\x00", b"a\x00"]))),
        ("user", user),
        ("label", Arc::new(Int64Array::from(vec![1, 0, 0]))),
    ];
    let columns = columns.map(|(name, array)| (name.to_owned(), array)).into();
    let parquet = encode_compressed_parquet(columns, Compression::BROTLI(Default::default()));
    let text = "label,item.price,item.brand.name,key,user.age\n1,1e300,x,text,1.5\n0,0.5,,ff00,2.5\n0,-1e300,z,6100,\n";
    let directory = TestDirectory::new();
    assert_eq!(
        directory.convert_unsplit(parquet).get_fingerprint(),
        directory.convert_unsplit(text).get_fingerprint()
    );
}

#[test]
fn timestamps_and_large_floats_are_normalized_across_writers() {
    let directory = TestDirectory::new();
    let micros = [0, 3_600_000_000, 3_600_250_000].map(|micros| 1_704_067_200_000_000 + micros);
    let encode_typed = |times: TimestampMicrosecondArray| {
        let columns: [(&str, ArrayRef); 3] = [
            ("label", Arc::new(Int64Array::from(vec![1, 0, 0]))),
            ("at", Arc::new(times)),
            ("id", Arc::new(Float64Array::from(vec![1.2345678901234568e18, 1e16, 1e-7]))),
        ];
        encode_parquet(columns.map(|(name, array)| (name.to_owned(), array)).into())
    };
    let format_text = |[a, b, c]: [&str; 3]| {
        format!("label,at,id\n1,{a},1.2345678901234568e+18\n0,{b},1e+16\n0,{c},1e-07\n").into_bytes()
    };
    let convert_content = |content| {
        directory
            .convert_content(content, |options| options.roles.categorical = split_names("at,id"))
            .unwrap()
    };
    let naive = TimestampMicrosecondArray::from(micros.to_vec());
    let expected = convert_content(encode_typed(naive.clone()));
    let mut values = read_first_vocabulary(&expected);
    values.sort();
    assert_eq!(values, ["2024-01-01", "2024-01-01 01:00:00", "2024-01-01 01:00:00.250"]);
    for content in [
        encode_typed(naive.with_timezone("Europe/Paris")),
        format_text(["2024-01-01", "2024-01-01 01:00:00", "2024-01-01 01:00:00.25"]),
        format_text([
            "2024-01-01T00:00:00.000000",
            "2024-01-01T01:00:00.000000",
            "2024-01-01T01:00:00.250000",
        ]),
        format_text(["2024-01-01T00:00:00.000Z", "2024-01-01 02:00:00+01:00", "2023-12-31 20:00:00.25-05"]),
    ] {
        assert_eq!(convert_content(content).get_fingerprint(), expected.get_fingerprint());
    }
    let invalid_timestamp = "2024-13-01 00:00:00";
    assert_eq!(
        read_first_vocabulary(&convert_content(format_text([invalid_timestamp; 3]))),
        [invalid_timestamp]
    );
}

#[test]
fn ambiguous_thousands_separator_requires_a_declared_role() {
    let (directory, text) = (TestDirectory::new(), "label;views\n1;640\n0;1.382\n0;12.000\n");
    assert_contains(
        &directory.get_conversion_error(text, |_| ()),
        &["`1.382` may separate thousands", "option `numeric` views"],
    );
    let dataset =
        directory.convert_content(text, |options| options.roles.numeric = split_names("views")).unwrap();
    assert_eq!(dataset.get_number_statistics()[0].min, 1.382);
}

#[test]
fn decimal_commas_are_parsed_only_when_enabled() {
    let (directory, text) = (TestDirectory::new(), "label;price\n1;3,5\n0;-1,25\n0;7\n");
    assert_contains(
        &directory.get_conversion_error(text, |_| ()),
        &["price", "`3,5`", "option `decimal_comma`"],
    );
    let dataset = directory.convert_content(text, |options| options.decimal_comma = true).unwrap();
    assert_eq!(
        dataset.get_fingerprint(),
        directory.convert_content(text.replace(',', "."), |_| ()).unwrap().get_fingerprint()
    );
}
