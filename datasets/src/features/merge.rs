//! Merges a parent run's features and vocabularies with those of a new dataset, for a warm start.

use anyhow::{Result, ensure};
use ferrofm_config::FeatureConfig;
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_storage::Location;

use super::Features;
use super::field::{Field, fit_categorical_field};
use super::numeric::NumericTransform;
use super::ranking::ValueRanker;
use crate::dataset::Dataset;
use crate::format::paths;
use crate::format::schema::{FIRST_ID, MISSING_ID, OOV_ID};
use crate::format::statistics::{CategoryStatistics, CountHistogram};
use crate::format::vocabulary::{VocabularyFile, VocabularyWriter, compute_partition_count};
use crate::input::{cells, names};
use crate::parallel;

/// Reads the table id of each id that the dataset stores in a categorical column.
pub(super) fn read_id_map(directory: &Location, column_index: usize) -> Result<Vec<u32>> {
    let bytes = locate_id_map(directory, column_index).read().with_kind(ErrorKind::CorruptStorage)?;
    Ok(bytes.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect())
}

fn locate_id_map(directory: &Location, column_index: usize) -> Location {
    directory.join(&format!("_{column_index:04}.ids"))
}

/// Where the rows of a continued run's table come from.
#[derive(Debug, PartialEq)]
pub struct TableSource {
    pub parent_table_index: usize,
    /// The new id of each of the parent's rows, or `u32::MAX` if it has none.
    pub new_row_ids: Vec<u32>,
}

impl TableSource {
    /// For a table whose ids stay.
    pub fn from_identity(parent_table_index: usize, row_count: u32) -> Self {
        Self { parent_table_index, new_row_ids: (0..row_count).collect() }
    }
}

impl Features {
    /// Adds the counts of `dataset` to those of the `parent` run, ranks and thresholds the values again, and
    /// writes the merged vocabularies to `output_directory`. Columns are matched by name. A numeric column of the
    /// parent keeps its statistics and buckets, and a new column is fitted to `dataset`.
    ///
    /// Also returns the source of each table, or `None` if it is new.
    pub fn merge_with_parent(
        parent: &Self,
        parent_vocabularies: &Location,
        dataset: &Dataset,
        config: &FeatureConfig,
        output_directory: &Location,
    ) -> Result<(Self, Vec<Option<TableSource>>)> {
        let (schema, fitted) = (dataset.get_schema(), Self::fit_to_dataset(dataset, config)?);
        schema.log_changes(&parent.schema);
        let merge_field = |(column_index, name): (usize, &String)| {
            let parent_index = names::find_index(&parent.schema.categorical, name);
            let open_vocabulary = |index: usize| {
                anyhow::Ok((
                    &parent.fields[index],
                    parent.open_vocabulary(parent_vocabularies, &parent.fields[index])?,
                ))
            };
            let parent_vocabulary = parent_index.map(open_vocabulary).transpose()?;
            let (field, new_row_ids, checksum) =
                merge_vocabulary(column_index, parent_vocabulary, dataset, config, output_directory)?;
            Ok((
                field,
                parent_index.map(|parent_table_index| TableSource { parent_table_index, new_row_ids }),
                checksum,
            ))
        };
        let results = parallel::map_to_vec(
            parallel::count_cores(),
            schema.categorical.iter().enumerate(),
            merge_field,
        )?;
        let (mut fields, mut sources, vocabulary_checksums): (Vec<_>, Vec<_>, Vec<_>) =
            results.into_iter().collect();

        let mut value_transforms = Vec::new();
        for (column_index, name) in schema.numeric.iter().enumerate() {
            let parent_index = names::find_index(&parent.schema.numeric, name);
            let (origin, origin_index) =
                parent_index.map_or((&fitted, column_index), |index| (parent, index));
            for transform in
                origin.value_transforms.iter().filter(|transform| transform.column_index == origin_index)
            {
                value_transforms.push(NumericTransform {
                    name: name.clone(),
                    column_index,
                    ..transform.clone()
                });
            }
            let mut bucket_fields = origin.fields.iter().enumerate().skip(origin.schema.categorical.len());
            if let Some((table_index, field)) =
                bucket_fields.find(|(_, field)| field.column_index == origin_index)
            {
                fields.push(Field { name: name.clone(), column_index, ..field.clone() });
                sources.push(parent_index.map(|_| TableSource::from_identity(table_index, field.row_count)));
            }
        }
        let merged_directory = Some(output_directory.to_string());
        Ok((Self { fields, value_transforms, merged_directory, vocabulary_checksums, ..fitted }, sources))
    }
}

/// Writes a categorical column's merged vocabulary and id map to `output_directory`. Returns the new field, the new id
/// of each of the parent's table rows, and the vocabulary's checksum. A new column has no `parent`.
fn merge_vocabulary(
    column_index: usize,
    parent: Option<(&Field, VocabularyFile)>,
    dataset: &Dataset,
    config: &FeatureConfig,
    output_directory: &Location,
) -> Result<(Field, Vec<u32>, String)> {
    let (name, (parent_field, parent_file)) =
        (&dataset.get_schema().categorical[column_index], parent.unzip());
    let parent_value_count = parent_file.as_ref().map_or(0, |file| file.value_count);
    let kept_count = parent_field.map_or(0, Field::count_kept_values);
    let literal_words = parent_field.map_or_default(|field| field.kind.get_literal_words());
    ensure!(
        kept_count <= parent_value_count,
        ErrorKind::CorruptStorage.make_error(format!(
            "the parent vocabulary of {name} is truncated: expected at least {kept_count} values"
        ))
    );
    // The parent's values come first, so in a tie at the `max_ids` threshold a value that has a trained row keeps
    // it. The unseen values are included: the new validation rows may hold some that only the parent run trained on.
    let mut files = Vec::from_iter(parent_file);
    for path in dataset.manifest.list_vocabulary_files(column_index) {
        files.push(VocabularyFile::open(dataset.location().join(&path), Some(dataset.get_checksum(&path)?))?);
    }
    let stored_count = files.iter().map(|file| file.value_count).sum::<usize>() - parent_value_count;
    let mut ranker = ValueRanker::new(compute_partition_count(&files));
    let logical_type = dataset.get_schema().logical_types.get(name).copied();
    for file in files {
        file.visit_values(None, |value, count| {
            ranker.push(&cells::normalize_value(value, logical_type), count)
        })?;
    }
    // If the new data has no empty cell, its conversion may have treated as missing a word that is a category
    // in the parent run.
    let CategoryStatistics { missing_spelling, missing_count, .. } =
        &dataset.get_category_statistics()[column_index];
    let is_literal = literal_words.contains(missing_spelling);
    if is_literal {
        ranker.push(missing_spelling.as_bytes(), *missing_count)?;
    }

    // The new id of each of the parent's table rows, and of each id that the dataset stores, which the missing word
    // follows.
    let create_id_map = |value_count| {
        Vec::from_iter([MISSING_ID, OOV_ID].into_iter().chain(std::iter::repeat_n(u32::MAX, value_count)))
    };
    let (mut new_row_ids, mut id_map) =
        (create_id_map(kept_count), create_id_map(stored_count + usize::from(is_literal)));
    let mut writer = VocabularyWriter::new(FIRST_ID, &std::env::temp_dir())?;
    let (mut histogram, mut id) = (CountHistogram::default(), FIRST_ID);
    ranker.visit_by_rank(|value, count, entry_indices| {
        for old_id in entry_indices.iter().map(|&index| FIRST_ID as usize + index as usize) {
            if old_id >= FIRST_ID as usize + parent_value_count {
                id_map[old_id - parent_value_count] = id;
            } else if let Some(new_id) = new_row_ids.get_mut(old_id) {
                *new_id = id;
            }
        }
        id += 1;
        histogram.push(count);
        writer.push(value, count)
    })?;
    let checksum = writer.finish_file(Some(&paths::locate_vocabulary(output_directory, column_index)))?;

    let field = fit_categorical_field(dataset, column_index, &histogram, config, literal_words);
    for id in new_row_ids.iter_mut().chain(&mut id_map).filter(|id| **id >= field.row_count) {
        *id = u32::MAX;
    }
    if let Some(missing_word_id) = id_map.pop_if(|_| is_literal) {
        id_map[MISSING_ID as usize] = missing_word_id;
    }
    locate_id_map(output_directory, column_index).write_from(bytemuck::cast_slice::<_, u8>(&id_map))?;
    Ok((field, new_row_ids, checksum))
}
