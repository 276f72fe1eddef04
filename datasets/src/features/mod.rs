//! The map from a dataset's columns to a model's fields and values.

pub(crate) mod drift;
pub(crate) mod embedding_file;
pub(crate) mod field;
pub(crate) mod merge;
pub(crate) mod numeric;
mod ranking;

use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
use ferrofm_config::{Bucketing, FeatureConfig, ValueTransform};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_core::{FeatureKind, InputSpec};
use ferrofm_storage::Location;
use serde::{Deserialize, Serialize};

use crate::dataset::Dataset;
use crate::format::checksum::{hash_stream, verify_checksum};
use crate::format::column::Column;
use crate::format::input_format::InputFormat;
use crate::format::paths;
use crate::format::schema::{DatasetSplit, FIRST_ID, MISSING_ID, OOV_ID, Schema};
use crate::format::vocabulary::VocabularyFile;
use crate::input::cells;
use crate::parallel;
use drift::ColumnProfile;
use field::{Field, FieldKind, OovRule, fit_categorical_field};
use numeric::NumericTransform;

/// Everything fitted to the training rows except the vocabularies, so small enough to send and store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Features {
    /// The fingerprint of the dataset whose stored ids these features can read.
    #[serde(rename = "dataset")]
    pub(crate) dataset_fingerprint: String,
    schema: Schema,
    fields: Vec<Field>,
    #[serde(rename = "values")]
    value_transforms: Vec<NumericTransform>,
    /// Training divides each row's weight by this, so that the weights' scale has no effect.
    #[serde(default = "get_unit_weight")]
    mean_weight: f64,
    /// Empty for a run of format 1.
    #[serde(default)]
    pub(crate) profiles: Vec<ColumnProfile>,
    /// The checksum of the run's copy of each vocabulary, once that is written. Empty for a run of format 1.
    #[serde(default)]
    vocabulary_checksums: Vec<String>,
    /// For a continued run: the directory of the merged vocabularies, whose ids differ from the dataset's.
    #[serde(rename = "merged")]
    merged_directory: Option<String>,
    /// For a continued run: each categorical column's table id for each stored id.
    #[serde(skip)]
    id_maps: Arc<OnceLock<Vec<Vec<u32>>>>,
}

/// Runs of format 1 train on the weights as they are.
fn get_unit_weight() -> f64 {
    1.0
}

impl Features {
    pub fn fit_to_dataset(dataset: &Dataset, config: &FeatureConfig) -> Result<Self> {
        let schema = dataset.get_schema();
        ensure!(
            schema.other_labels.is_empty() || config.negative_sampling_rate >= 1.0,
            ErrorKind::Usage.make_error(
                "option `keep_negatives` needs a single label: dropping one label's negatives would bias the others"
            )
        );
        let histograms = dataset.read_count_histograms()?;
        let indexed_histograms = histograms.iter().enumerate();
        let mut fields: Vec<_> = indexed_histograms
            .map(|(column_index, histogram)| {
                fit_categorical_field(dataset, column_index, histogram, config, &[])
            })
            .collect();
        let (mut value_transforms, scalar_count) = (Vec::new(), schema.get_scalar_names().len());
        for (column_index, (name, statistics)) in
            schema.numeric.iter().zip(dataset.get_number_statistics()).enumerate()
        {
            // The elements of a vector are only standardised.
            let (value_transform, buckets) = match column_index < scalar_count {
                true => (config.value_transform, config.buckets),
                false => (ValueTransform::Standard, Bucketing::None),
            };
            value_transforms.extend(NumericTransform::fit_to_column(
                name,
                column_index,
                statistics,
                dataset.get_row_count(DatasetSplit::Train),
                value_transform,
            ));
            if let Some(edges) = numeric::compute_bucket_edges(statistics, buckets) {
                let row_count = FIRST_ID + edges.len() as u32 + 1;
                fields.push(Field {
                    name: name.clone(),
                    row_count,
                    column_index,
                    kind: FieldKind::Bucket { edges },
                });
            }
        }
        ensure!(
            fields.len() + value_transforms.len() > 0,
            ErrorKind::Usage.make_error(
                "the model would have no inputs: the dataset has only numeric columns, and features.values \
                 and features.buckets are both \"none\""
            )
        );
        Ok(Self::new(dataset, fields, value_transforms))
    }

    /// Applies the thresholds of `config` to the vocabularies of the `parent` run's own dataset, and keeps
    /// its numeric transforms.
    pub fn refit_vocabularies(parent: &Self, dataset: &Dataset, config: &FeatureConfig) -> Result<Self> {
        Ok(Self {
            value_transforms: parent.value_transforms.clone(),
            ..Self::fit_to_dataset(dataset, config)?
        })
    }

    /// Sets the directory of a continued run's merged vocabularies, in case the run has been moved.
    pub fn relocate_vocabularies(&mut self, vocabularies: &Location) {
        if let Some(directory) = &mut self.merged_directory {
            *directory = vocabularies.to_string();
            self.id_maps = Arc::default();
        }
    }

    /// Loads `id_maps` on first use. Empty unless the run is a continued one.
    fn load_id_maps(&self, dataset: &Dataset) -> Result<&[Vec<u32>]> {
        let Some(directory) = &self.merged_directory else { return Ok(&[]) };
        if let Some(id_maps) = self.id_maps.get() {
            return Ok(id_maps);
        }
        let (directory, column_indices) =
            (dataset.location().parse_related(directory)?, 0..self.schema.categorical.len());
        let id_maps =
            column_indices.map(|index| merge::read_id_map(&directory, index)).collect::<Result<_>>()?;
        Ok(self.id_maps.get_or_init(|| id_maps))
    }

    fn new(dataset: &Dataset, fields: Vec<Field>, value_transforms: Vec<NumericTransform>) -> Self {
        Self {
            dataset_fingerprint: dataset.get_fingerprint().into(),
            schema: dataset.get_schema().clone(),
            fields,
            value_transforms,
            mean_weight: dataset.get_mean_weight(),
            profiles: drift::build_profiles(dataset),
            vocabulary_checksums: Vec::new(),
            merged_directory: None,
            id_maps: Arc::default(),
        }
    }

    /// What a model reads: a feature and a table of `embedding_dim` for each field, then the histories, the numbers
    /// and the vectors.
    pub fn build_input_spec(&self, embedding_dim: usize) -> InputSpec {
        let Self { schema, fields, value_transforms, .. } = self;
        let mut spec = InputSpec {
            labels: schema.iter_labels().cloned().collect(),
            weight: schema.weight.clone(),
            group: schema.group.clone(),
            ..InputSpec::new(&schema.label)
        };
        let list_indices = schema.categorical.len() - schema.lists.len()..schema.categorical.len();
        for field in fields {
            let table_index = spec.add_table(&field.name, field.row_count, embedding_dim);
            let kind = match list_indices.contains(&table_index) {
                true => FeatureKind::IdList { table_index },
                false => FeatureKind::Id { table_index },
            };
            spec.add_feature(&field.name, kind);
        }
        for history in &schema.histories {
            spec.add_history_feature(&history.name, schema.find_item_index(history));
        }
        let scalar_count = schema.get_scalar_names().len();
        for transform in value_transforms.iter().filter(|transform| transform.column_index < scalar_count) {
            spec.add_feature(&transform.name, FeatureKind::Number);
        }
        for vector in &schema.vectors {
            spec.add_feature(&vector.name, FeatureKind::Vector { len: vector.len });
        }
        spec
    }

    /// Scales the weights of training rows to a mean of 1.
    pub fn normalize_weights(&self, weights: &mut [f32]) {
        weights.iter_mut().for_each(|weight| *weight = (f64::from(*weight) / self.mean_weight) as f32);
    }

    /// One for each table: the categorical fields, then the bucketed ones. A history has no entry.
    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// For each field, the rule by which training remaps some of its ids to the OOV row, if it has one.
    pub fn list_oov_rules(&self) -> Vec<Option<OovRule>> {
        let get_rule = |field: &Field| match field.kind {
            FieldKind::Category { first_oov_sample_id: Some(first_id), .. } => {
                Some(OovRule { first_id, column_index: field.column_index as u32 })
            }
            _ => None,
        };
        self.fields.iter().map(get_rule).collect()
    }

    /// The number of numeric values per example.
    pub fn get_value_count(&self) -> usize {
        self.value_transforms.len()
    }

    pub fn value_transforms(&self) -> &[NumericTransform] {
        &self.value_transforms
    }

    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// Changes how scoring reads raw files, by each option that `overrides` has.
    pub fn override_input_format(&mut self, overrides: InputFormat) {
        self.schema.input_format.apply_overrides(overrides);
    }

    pub(crate) fn get_categorical_fields(&self) -> &[Field] {
        &self.fields[..self.schema.categorical.len()]
    }

    /// Copies the vocabularies to `output_directory`, including the values below the thresholds, whose counts
    /// a continued run needs. Returns these features with the copies' checksums.
    pub fn save_vocabularies(&self, dataset: &Dataset, output_directory: &Location) -> Result<Self> {
        let source_directory = match &self.merged_directory {
            Some(directory) => output_directory.parse_related(directory)?,
            None => dataset.location().join(paths::VOCABULARIES_DIRECTORY),
        };
        let copy_vocabulary = |field: &Field| {
            let [source, target] = [&source_directory, output_directory]
                .map(|directory| paths::locate_vocabulary(directory, field.column_index));
            if !source.is_same_file(&target) {
                target.write_from(source.open_reader().with_kind(ErrorKind::CorruptStorage)?)?;
            }
            let checksum = hash_stream(target.open_reader()?)?;
            let expected = match self.merged_directory {
                Some(_) => self.get_vocabulary_checksum(field).unwrap_or(&checksum),
                None => dataset.get_checksum(&paths::get_vocabulary_path(
                    paths::VOCABULARIES_DIRECTORY,
                    field.column_index,
                ))?,
            };
            verify_checksum(&source, &checksum, expected).map(|()| checksum)
        };
        let vocabulary_checksums = parallel::map_to_vec(
            parallel::count_io_threads(output_directory, parallel::count_cores()),
            self.get_categorical_fields().iter(),
            copy_vocabulary,
        )?;
        Ok(Self { vocabulary_checksums, ..self.clone() })
    }

    /// Calls `visit(value, id)` in id order for the values that have a table row in the field at `field_index`.
    pub fn visit_vocabulary(
        &self,
        vocabularies: &Location,
        field_index: usize,
        mut visit: impl FnMut(&str, u32) -> Result<()>,
    ) -> Result<()> {
        let Some(field) = self.get_categorical_fields().get(field_index) else {
            bail!(ErrorKind::Usage.make_error(format!("field {field_index} is not categorical")))
        };
        let mut id = FIRST_ID - 1;
        self.open_vocabulary(vocabularies, field)?.visit_values(
            Some(field.count_kept_values()),
            |value, _| {
                id += 1;
                visit(value, id)
            },
        )
    }

    pub(crate) fn open_vocabulary(&self, directory: &Location, field: &Field) -> Result<VocabularyFile> {
        let location = paths::locate_vocabulary(directory, field.column_index);
        VocabularyFile::open(location, self.get_vocabulary_checksum(field))
    }

    fn get_vocabulary_checksum(&self, field: &Field) -> Option<&str> {
        self.vocabulary_checksums.get(field.column_index).map(String::as_str)
    }

    /// Calls `visit(text, id)` for each spelling that common writers give a value of the field at `field_index`.
    /// Any other text is OOV.
    pub fn visit_spellings(
        &self,
        vocabularies: &Location,
        field_index: usize,
        mut visit: impl FnMut(&str, u32) -> Result<()>,
    ) -> Result<()> {
        self.visit_vocabulary(vocabularies, field_index, |value, id| {
            visit(value, id)?;
            cells::list_other_spellings(value).into_iter().try_for_each(|text| visit(&text, id))
        })?;
        let literal_words = self.fields[field_index].kind.get_literal_words();
        cells::MISSING_SPELLINGS
            .into_iter()
            .filter(|text| !literal_words.iter().any(|word| word == text))
            .try_for_each(|text| visit(text, MISSING_ID))
    }

    /// Replaces the stored ids in `columns`, the categorical ones and the histories, with table ids.
    pub(crate) fn map_to_table_ids(&self, dataset: &Dataset, columns: &mut [Column]) -> Result<()> {
        let id_maps = self.load_id_maps(dataset)?;
        for (Column { cells, .. }, index) in columns.iter_mut().zip(self.schema.iter_vocabulary_indices()) {
            let field = &self.fields[index];
            if let Some(ids) = id_maps.get(field.column_index) {
                cells.iter_mut().for_each(|id| *id = ids.get(*id as usize).copied().unwrap_or(OOV_ID));
            }
            cells.iter_mut().for_each(|id| *id = if *id < field.row_count { *id } else { OOV_ID });
        }
        Ok(())
    }
}
