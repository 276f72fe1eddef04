//! The options and resources of a conversion.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use ferrofm_core::error::ErrorKind;
use serde::{Deserialize, Serialize};

use crate::format::input_format::InputFormat;
use crate::format::schema::{Schema, TimeColumn};
use crate::input::names;
use crate::parallel;

const DEFAULT_PERCENTAGES: [f64; 3] = [90.0, 10.0, 0.0];

/// Everything that determines a dataset's content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConvertOptions {
    /// Files, directories and globs.
    pub inputs: Vec<String>,
    pub valid: Vec<String>,
    pub test: Vec<String>,
    /// The default is `none` if there are validation files, else `tail:90,10`, or `random:90,10` if the last
    /// rows are not representative.
    pub split: Option<SplitStrategy>,
    pub split_seed: u64,
    pub roles: ColumnRoles,
    pub decimal_comma: bool,
    pub input_format: InputFormat,
    /// The schema of the run that this data continues. It supplies the roles and input options that are not given.
    pub parent_schema: Option<Schema>,
    /// If set, malformed rows are skipped, up to this fraction of each split.
    pub max_bad_row_share: Option<f64>,
    /// Whether to replace a different dataset in the output directory.
    pub overwrite: bool,
}

/// The resources that a conversion may use. None of them changes the result.
#[derive(Clone, Debug)]
pub struct ConvertResources {
    pub memory_limit: u64,
    pub thread_count: usize,
    /// Where intermediate files go: by default in the dataset, or the temporary directory if that is in a
    /// bucket.
    pub scratch_directory: Option<PathBuf>,
}

impl Default for ConvertResources {
    fn default() -> Self {
        Self { memory_limit: 2 << 30, thread_count: parallel::count_cores(), scratch_directory: None }
    }
}

impl ConvertResources {
    /// The number of threads that fit in `memory_limit` if each needs `bytes_per_thread`.
    pub(super) fn count_threads_for_memory(&self, bytes_per_thread: u64) -> usize {
        self.thread_count.min((self.memory_limit / bytes_per_thread) as usize).max(1)
    }
}

/// The roles that the user gave. The other columns' are inferred.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ColumnRoles {
    /// The main label.
    pub label: Option<String>,
    pub other_labels: Vec<String>,
    pub weight: Option<String>,
    /// The column whose rows are ranked against each other. Whether it is a feature does not depend on this.
    pub group: Option<String>,
    pub numeric: Vec<String>,
    pub categorical: Vec<String>,
    pub list: Vec<String>,
    /// For each history, the categorical column whose table it shares.
    pub history: BTreeMap<String, String>,
    pub vector: Vec<String>,
    /// A split by time uses the first.
    pub time: Vec<String>,
    pub ignore: Vec<String>,
    /// Columns that may predict the label all by themselves.
    pub allow_leak: Vec<String>,
}

impl ColumnRoles {
    /// The roles that the columns of `schema` have.
    pub fn from_schema(schema: &Schema) -> Self {
        let histories = schema.histories.iter().map(|history| (history.name.clone(), history.item.clone()));
        Self {
            label: Some(schema.label.clone()),
            other_labels: schema.other_labels.clone(),
            weight: schema.weight.clone(),
            group: schema.group.clone(),
            numeric: schema.get_scalar_names().to_vec(),
            categorical: schema.get_category_names().to_vec(),
            list: schema.lists.clone(),
            history: histories.collect(),
            vector: schema.vectors.iter().map(|vector| vector.name.clone()).collect(),
            time: schema.times.iter().map(|time| time.name.clone()).collect(),
            ..Self::default()
        }
    }
}

/// How the inputs' rows are divided, with the percentages for training, validation and test.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SplitStrategy {
    Tail([f64; 3]),
    Random([f64; 3]),
    /// Holds out the latest rows.
    Time([f64; 3]),
    None,
}

impl FromStr for SplitStrategy {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const SYNTAX_MESSAGE: &str = "expected tail:90,10, random:80,10,10, time:80,10,10 or none";
        let (kind, percentages) = text.split_once(':').unwrap_or((text, ""));
        let percentages: Result<Vec<f64>, _> =
            percentages.split(',').map(|percentage| percentage.trim().parse()).collect();
        let percentages = match percentages.as_deref() {
            _ if text == "none" => return Ok(Self::None),
            Ok(&[train, valid]) => [train, valid, 0.0],
            Ok(&[train, valid, test]) => [train, valid, test],
            _ => bail!(ErrorKind::Usage.make_error(SYNTAX_MESSAGE)),
        };
        ensure!(
            percentages[0] > 0.0
                && percentages.iter().all(|&percentage| percentage >= 0.0)
                && (percentages.iter().sum::<f64>() - 100.0).abs() < 1e-6,
            ErrorKind::Usage.make_error(format!(
                "the percentages must add up to 100, with some for training, but are {percentages:?}"
            ))
        );
        match kind {
            "tail" => Ok(Self::Tail(percentages)),
            "random" => Ok(Self::Random(percentages)),
            "time" => Ok(Self::Time(percentages)),
            _ => bail!(ErrorKind::Usage.make_error(SYNTAX_MESSAGE)),
        }
    }
}

impl fmt::Display for SplitStrategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, [train, valid, test]) = match *self {
            Self::Tail(percentages) => ("tail", percentages),
            Self::Random(percentages) => ("random", percentages),
            Self::Time(percentages) => ("time", percentages),
            Self::None => return f.write_str("none"),
        };
        write!(f, "{kind}:{train},{valid}")?;
        if test > 0.0 { write!(f, ",{test}") } else { Ok(()) }
    }
}

impl SplitStrategy {
    pub(super) const DEFAULT: Self = Self::Tail(DEFAULT_PERCENTAGES);

    pub(super) fn get_percentages(self) -> [f64; 3] {
        match self {
            Self::Tail(percentages) | Self::Random(percentages) | Self::Time(percentages) => percentages,
            Self::None => [100.0, 0.0, 0.0],
        }
    }
}

impl ConvertOptions {
    /// The strategy to use instead of the default if the last rows are not representative.
    pub(super) fn get_fallback_split(&self) -> Option<SplitStrategy> {
        (self.split.is_none() && self.valid.is_empty()).then_some(SplitStrategy::Random(DEFAULT_PERCENTAGES))
    }

    /// The column that orders the rows, if they are split by time.
    pub(super) fn find_split_time<'a>(&self, schema: &'a Schema) -> Result<Option<&'a TimeColumn>> {
        let Some(split @ SplitStrategy::Time(_)) = self.split else { return Ok(None) };
        let time_names = Vec::from_iter(schema.times.iter().map(|time| time.name.clone()));
        let declared_index = self.roles.time.first().and_then(|name| names::find_index(&time_names, name));
        let problem = match (declared_index, &schema.times[..]) {
            (Some(index), times) => return Ok(Some(&times[index])),
            (None, [time]) => return Ok(Some(time)),
            (None, []) => "needs a time column".into(),
            (None, _) => format!("could use any of {}", names::format_names(&time_names)),
        };
        bail!(
            ErrorKind::Usage
                .make_error(format!("option `split` {split} {problem}: name it with option `time`"))
        )
    }

    pub(super) fn resolve_split_strategy(&self) -> Result<SplitStrategy> {
        let default = if self.valid.is_empty() { SplitStrategy::DEFAULT } else { SplitStrategy::None };
        let split = self.split.unwrap_or(default);
        let [_, valid, test] = split.get_percentages();
        ensure!(
            valid == 0.0 || self.valid.is_empty(),
            ErrorKind::Usage.make_error(format!(
                "option `split` {split} and option `valid` both give validation rows: drop one"
            ))
        );
        ensure!(
            test == 0.0 || self.test.is_empty(),
            ErrorKind::Usage.make_error(format!(
                "option `split` {split} and option `test` both give test rows: drop one"
            ))
        );
        Ok(split)
    }
}

/// The stages for which a conversion reports progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvertStage {
    /// Parsing the inputs. Progress is in bytes of the input files.
    Parsing,
    /// Building the vocabularies and numeric statistics. Progress is in columns.
    BuildingVocabularies,
    /// Shuffling and writing. Progress is in rows, each of which is counted once for each of the two.
    Writing,
}

pub trait ConvertProgress: Sync {
    fn begin_stage(&self, _stage: ConvertStage, _total: u64) {}
    fn add_progress(&self, _increment: u64) {}
}

/// Reports nothing.
impl ConvertProgress for () {}
