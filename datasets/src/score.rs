//! Encodes raw files as micro-batches, for a trained model to score.

use anyhow::{Result, ensure};
use arrow_array::{ArrayRef, StringArray};
use arrow_schema::FieldRef;
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_core::memory::read_memory_limit;
use ferrofm_storage::Location;

use crate::batch::BatchEncoder;
use crate::features::Features;
use crate::features::drift::{self, ColumnSums};
use crate::features::field::Field;
use crate::format::column::{Column, Columns};
use crate::format::schema::{ColumnRole, FIRST_ID, LogicalType, MISSING_ID, MISSING_LABEL, OOV_ID};
use crate::format::vocabulary::compute_partition_count;
use crate::input::block::{BlockColumn, RowBlock};
use crate::input::file::InputFile;
use crate::input::layout::ExpectedInput;
use crate::input::listing::expand_inputs;
use crate::input::read::ReadRequest;
use crate::input::summary::{ReadSummary, check_bad_row_share};
use crate::input::{cells, names};
use crate::parallel;
use crate::vocabulary_index::{VocabularyIndex, VocabularyIndexBuilder};
use ferrofm_core::MicroBatch;

/// The approximate size of the input text that one [`ScoreBlock`] covers.
const BLOCK_BYTES: usize = 2 << 20;
/// The vocabularies' dictionaries share the memory limit divided by this, in proportion to their tables' rows.
const MEMORY_LIMIT_DIVISOR: u64 = 8;
/// The minimum share of one dictionary.
const MIN_DICTIONARY_BYTES: usize = 1 << 20;

pub struct ScoreOptions {
    /// Without labels, every example gets the label 0, the weight 1 and no group.
    pub requires_labels: bool,
    /// The input columns to copy to the output.
    pub kept_columns: Vec<String>,
    /// If set, malformed rows are skipped, up to this fraction of all rows.
    pub max_bad_row_share: Option<f64>,
    /// The maximum number of examples in one micro-batch.
    pub max_example_count: usize,
}

pub struct ScoreBlock {
    pub batches: Vec<MicroBatch>,
    pub kept: Vec<KeptColumn>,
}

pub struct KeptColumn {
    /// The cells exactly as the input spells them.
    pub text: StringArray,
    /// For Parquet input: the field as the file declares it, and values that can be cast to its type.
    pub typed_values: Option<(FieldRef, ArrayRef)>,
}

pub struct ScoredRows {
    pub row_count: u64,
    pub skipped_row_count: u64,
}

/// Streams `inputs` through `map`, on all cores, and then through `sink`, in input order.
pub fn score_inputs<T: Send>(
    inputs: &[String],
    features: &Features,
    vocabularies: &Location,
    options: &ScoreOptions,
    map: impl Fn(ScoreBlock) -> Result<T> + Sync,
    mut sink: impl FnMut(T) -> Result<()> + Send,
) -> Result<ScoredRows> {
    let schema = features.schema();
    let archive_member = if options.requires_labels { "train.txt" } else { "test.txt" };
    let expected = ExpectedInput {
        archive_member,
        ..ExpectedInput::for_training(&schema.source_columns, &schema.label, &schema.input_format)
    };
    let mut drift_sums = vec![ColumnSums::default(); schema.count_columns() - schema.get_numeric_offset()];
    let (mut loaded_vocabularies, mut summaries) = (None, Vec::new());
    for input in InputFile::open_files(&expand_inputs(inputs)?, expected) {
        let input = input?;
        let file = input.file.clone();
        if input.is_blank() {
            tracing::warn!("{file} has no rows");
            continue;
        }
        let vocabularies = match &loaded_vocabularies {
            Some(loaded) => loaded,
            None => &*loaded_vocabularies.insert(load_vocabularies(features, vocabularies, &input)?),
        };
        let (request, absent_indices) = build_request(&input, features, vocabularies, options)?;
        let encode_block = |mut block: RowBlock| {
            block.expand_vectors(&request.columns);
            let (mut block_columns, row_count) = (block.columns.iter(), block.count_rows());
            let mut vocabularies = schema.iter_vocabulary_indices().map(|index| &vocabularies[index]);
            let build_column = |(index, (_, role)): (usize, (&str, ColumnRole))| {
                let column = (!absent_indices.contains(&index)).then(|| block_columns.next()).flatten();
                let cells = match (column, role) {
                    (None, ColumnRole::Weight) => vec![1f32.to_bits(); row_count],
                    (None, ColumnRole::Label) if options.requires_labels => vec![MISSING_LABEL; row_count],
                    (None, _) => vec![0; row_count],
                    (Some(column), ColumnRole::Categorical | ColumnRole::List { .. }) => {
                        return vocabularies.next().expect("each has a vocabulary").look_up_ids(column);
                    }
                    (Some(column), _) => column.gather_values(&column.cells).collect(),
                };
                Ok(cells.into())
            };
            let columns: Columns =
                schema.iter_columns().enumerate().map(build_column).collect::<Result<_>>()?;
            let copy_kept_column = |column: &BlockColumn| KeptColumn {
                text: StringArray::from_iter_values(
                    (0..block.count_rows()).map(|row| String::from_utf8_lossy(column.get_text(row))),
                ),
                typed_values: column.typed_values.clone(),
            };
            let mut batches =
                BatchEncoder::new(features).encode_batches(features, &columns, options.max_example_count);
            if schema.get_group_index().is_some_and(|index| absent_indices.contains(&index)) {
                batches.iter_mut().for_each(|batch| batch.group_ids.clear());
            }
            let output = map(ScoreBlock { batches, kept: block_columns.map(copy_kept_column).collect() })?;
            Ok((output, drift::sum_sampled_rows(schema, &columns)))
        };
        let summary = input.read_blocks(&request, encode_block, |(output, block_sums)| {
            drift_sums.iter_mut().zip(&block_sums).for_each(|(total, sums)| total.add(sums));
            sink(output)
        })?;
        reject_thousands_separators(&file, features, &request, &summary)?;
        summaries.push(summary);
    }
    check_bad_row_share(summaries.iter(), options.max_bad_row_share.unwrap_or(0.0))?;
    drift::warn_of_drift(schema, &features.profiles, features.get_categorical_fields(), &drift_sums);
    Ok(ScoredRows {
        row_count: summaries.iter().map(|summary| summary.row_count).sum(),
        skipped_row_count: summaries.iter().map(|summary| summary.skipped_row_count).sum(),
    })
}

/// Returns the request for `input`, and the indices of the stored labels, weight and group that it leaves out.
fn build_request(
    input: &InputFile,
    features: &Features,
    vocabularies: &[Vocabulary],
    options: &ScoreOptions,
) -> Result<(ReadRequest<'static>, Vec<usize>)> {
    let schema = features.schema();
    let has_column = |name: &str| names::find_index(&input.names, name).is_some();
    ensure!(
        !options.requires_labels || has_column(&schema.label),
        ErrorKind::InvalidData.make_error(format!(
            "{} has no label column `{}`, so it can be predicted but not evaluated",
            input.file, schema.label
        ))
    );
    let (mut columns, mut absent_indices) = (Vec::new(), Vec::new());
    for (index, (name, role)) in schema.iter_input_columns().enumerate() {
        // A label may be missing on any number of lines, but a weight or a group on none.
        let is_present = if role.is_label() { has_column(name) } else { input.shows_column(name) };
        if index >= schema.get_numeric_offset() || options.requires_labels && is_present {
            columns.push((input.find_column(name).with_kind(ErrorKind::InvalidData)?, Some(role)));
            continue;
        }
        absent_indices.push(index);
        let (role_name, consequence) = match role {
            ColumnRole::Weight => ("weight", "each of its rows has the weight 1"),
            ColumnRole::Group => ("group", "its rows have no group"),
            _ => ("label", "that label is missing in each of its rows"),
        };
        if options.requires_labels {
            tracing::warn!("{} has no {role_name} column `{name}`, so {consequence}", input.file);
        }
    }
    let logical_types = schema.list_logical_types(columns.len(), |index| vocabularies[index].logical_type);
    for name in &options.kept_columns {
        columns.push((input.find_column(name).with_kind(ErrorKind::Usage)?, None));
    }
    let request = ReadRequest {
        columns,
        logical_types,
        decimal_comma: schema.decimal_comma,
        skip_bad_rows: options.max_bad_row_share.is_some(),
        thread_count: parallel::count_cores(),
        block_bytes: BLOCK_BYTES,
        report_progress: &drop,
    };
    Ok((request, absent_indices))
}

/// A point is ambiguous if the model was trained with decimal commas, or on integers only.
fn reject_thousands_separators(
    file: &Location,
    features: &Features,
    request: &ReadRequest,
    summary: &ReadSummary,
) -> Result<()> {
    let schema = features.schema();
    let usages = request
        .columns
        .iter()
        .zip(&summary.point_usages)
        .filter(|((_, role), _)| *role == Some(ColumnRole::Numeric));
    for (numeric_index, (name, (_, usage))) in schema.numeric.iter().zip(usages).enumerate() {
        let has_only_integers =
            features.profiles.get(numeric_index).is_some_and(|profile| profile.has_only_integers);
        if summary.may_group_thousands && (schema.decimal_comma || has_only_integers) {
            let advice = if schema.decimal_comma {
                "write a comma, as in training"
            } else {
                "save it with commas or tabs between the cells"
            };
            usage.find_ambiguity(&file.to_string(), name, advice).map_or(Ok(()), Err)?;
        }
    }
    Ok(())
}

/// The values of a categorical field that have a table row.
struct Vocabulary<'a> {
    field: &'a Field,
    /// The code of a value is its id minus [`FIRST_ID`].
    index: VocabularyIndex,
    /// The type that training or the first input declares. Vocabulary and input are both normalised to it.
    logical_type: Option<LogicalType>,
}

fn load_vocabularies<'a>(
    features: &'a Features,
    directory: &Location,
    first_input: &InputFile,
) -> Result<Vec<Vocabulary<'a>>> {
    let fields = features.get_categorical_fields();
    let row_count: f64 = fields.iter().map(|field| f64::from(field.row_count)).sum();
    let bytes_per_row = (read_memory_limit()? / MEMORY_LIMIT_DIVISOR) as f64 / row_count;
    let load_vocabulary = |field: &'a Field| {
        let declared_type = names::find_index(&first_input.names, &field.name)
            .and_then(|index| first_input.get_logical_type(index));
        let logical_type = features.schema().logical_types.get(&field.name).copied().or(declared_type);
        let file = features.open_vocabulary(directory, field)?;
        let max_dictionary_bytes =
            ((bytes_per_row * f64::from(field.row_count)) as usize).max(MIN_DICTIONARY_BYTES);
        let mut builder = VocabularyIndexBuilder::new(max_dictionary_bytes, compute_partition_count([&file]));
        file.visit_values(Some(field.count_kept_values()), |value, _| {
            builder.push(&cells::normalize_value(value, logical_type))
        })?;
        Ok(Vocabulary { field, index: builder.build_index()?, logical_type })
    };
    parallel::map_to_vec(
        parallel::count_io_threads(directory, parallel::count_cores()),
        fields.iter(),
        load_vocabulary,
    )
}

impl Vocabulary<'_> {
    fn look_up_ids(&self, column: &BlockColumn) -> Result<Column> {
        let is_literal =
            |text| self.field.kind.get_literal_words().iter().any(|word| word.as_bytes() == text);
        let mut ids = Vec::with_capacity(column.strings.len());
        for code in 0..column.strings.len() {
            ids.push(match self.index.find_code(&column.strings, code)? {
                Some(code) => FIRST_ID + code,
                None if cells::is_missing(column.strings.get(code))
                    && !is_literal(column.strings.get(code)) =>
                {
                    MISSING_ID
                }
                None => OOV_ID,
            });
        }
        let Some(mut lists) = column.gather_lists() else {
            return Ok(Vec::from_iter(column.gather_values(&ids)).into());
        };
        lists.cells.iter_mut().for_each(|entry| *entry = ids[*entry as usize]);
        Ok(lists)
    }
}
