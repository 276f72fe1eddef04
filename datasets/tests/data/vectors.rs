//! Vectors of floats.

use arrow_array::ListArray;
use arrow_array::types::Float32Type;
use ferrofm_core::FeatureKind;

use super::*;

/// Missing in every tenth row.
fn generate_vector(row: u64) -> Option<[f32; 3]> {
    (!row.is_multiple_of(10))
        .then(|| [0, 1, 2].map(|index| sample_index(row, index, 1000) as f32 / 7.0 - 30.0))
}

fn format_vectors(opening: &str, separator: &str, closing: &str) -> Vec<u8> {
    format_column(300, |row| {
        generate_vector(row).map_or_default(|vector| {
            format!("{opening}{}{closing}", vector.map(|x| x.to_string()).join(separator))
        })
    })
}

#[test]
fn every_spelling_of_a_vector_is_inferred_and_standardised() {
    let directory = TestDirectory::new();
    let vectors = (0..300).map(|row| generate_vector(row).map(|vector| vector.map(Some)));
    let parquet = encode_parquet_column(ListArray::from_iter_primitive::<Float32Type, _, _>(vectors));
    let dataset = directory.convert_unsplit(&parquet);
    assert_eq!(fit_features(&dataset).build_input_spec(4).features[0].kind, FeatureKind::Vector { len: 3 });

    let statistics = dataset.get_number_statistics();
    let standardize =
        |index: usize, x: f32| (f64::from(x) - statistics[index].mean) / statistics[index].std_dev;
    let expected = Vec::from_iter((0..300).flat_map(|row| {
        generate_vector(row)
            .map_or([0.0; 3], |vector| [0, 1, 2].map(|index| standardize(index, vector[index])))
    }));
    for content in [
        parquet,
        format_vectors("[", ", ", "]"),
        format_vectors("[", " ", "]"),
        format_vectors("", " ", ""),
        format_vectors("", ",", ""),
    ] {
        assert_eq!(directory.convert_unsplit(&content).get_fingerprint(), dataset.get_fingerprint());
        let batches = score_batches(&dataset, directory.write_file("new", content), false).unwrap();
        let actual = Vec::from_iter(batches.into_iter().flat_map(|batch| batch.values));
        assert_eq!(actual.len(), expected.len());
        assert!(
            actual
                .iter()
                .zip(&expected)
                .all(|(&actual, expected)| (f64::from(actual) - expected).abs() < 1e-5)
        );
    }
}

#[test]
fn vector_of_another_length_or_with_a_word_is_a_bad_row() {
    let directory = TestDirectory::new();
    for (cell, problem) in [("[1.5]", "has 1 numbers, expected 2"), ("[1.5, a]", "not a finite number")] {
        let content = format_column(50, |row| if row == 0 { cell.into() } else { format!("[{row}.5, 2]") });
        assert_contains(&directory.get_conversion_error(content, |_| ()), &["line 2, column 2 (x)", problem]);
    }
}

#[test]
fn integers_are_a_vector_only_if_declared() {
    let (directory, content) = (TestDirectory::new(), format_column(50, |row| format!("[{}, 2]", row % 3)));
    assert_eq!(directory.convert_unsplit(&content).get_schema().lists, ["x"]);
    let dataset =
        directory.convert_content(&content, |options| options.roles.vector = split_names("x")).unwrap();
    assert_eq!(dataset.get_schema().numeric, ["x[0]", "x[1]"]);
}
