//! The flags of a conversion.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::ArgMatches;
use ferrofm::{ColumnRoles, ConvertOptions, ConvertResources, SplitStrategy};
use ferrofm_datasets::{ColumnNames, read_text};
use toml::Value;

use super::common::BadRowFlags;
use super::input::InputFlags;

/// What the process takes before it does anything, nearly all of it for libtorch.
const PROGRAM_MEMORY: ByteSize = ByteSize::mib(128);
const MIN_MEMORY_LIMIT: ByteSize = ByteSize::mib(192);

#[derive(clap::Args)]
#[command(next_help_heading = "Converting raw files")]
pub struct ConvertFlags {
    /// tail:TRAIN,VALID[,TEST] in percent, the same with random: or time:, or none [default: tail:90,10, but
    /// random:90,10 for rows that are sorted by label or partitioned by other than time]
    #[arg(long)]
    split: Option<SplitStrategy>,

    /// The seed of a random split [default: 0]
    #[arg(long, value_name = "N")]
    split_seed: Option<u64>,

    /// Validation rows, instead of a split. May be repeated.
    #[arg(long, value_name = "FILE")]
    valid: Vec<String>,

    /// Test rows. May be repeated.
    #[arg(long, value_name = "FILE")]
    test: Vec<String>,

    /// The label column, or several with the main one first: 0/1, -1/1 or true/false [default: one named label,
    /// click, target or the like]
    #[arg(long, value_name = "COL")]
    label: Vec<ColumnNames>,

    /// A column of sample weights.
    #[arg(long, value_name = "COL")]
    weight: Option<String>,

    /// The column whose rows are ranked against each other, such as the user. It may be a feature too.
    #[arg(long, value_name = "COL")]
    group: Option<String>,

    /// Columns that are quantities.
    #[arg(long, value_name = "A,B")]
    numeric: Vec<ColumnNames>,

    /// Columns that are categories.
    #[arg(long, value_name = "C,D")]
    categorical: Vec<ColumnNames>,

    /// Columns with several categories in a cell, which are pooled.
    #[arg(long, value_name = "A,B")]
    list: Vec<ColumnNames>,

    /// Lists in time order, newest last, each of which shares the table of the categorical column ITEM.
    #[arg(long, value_name = "H=ITEM")]
    history: Vec<ColumnNames>,

    /// Columns with a fixed number of floats in a cell.
    #[arg(long, value_name = "A,B")]
    vector: Vec<ColumnNames>,

    /// Columns of ISO 8601 or Unix times, which give the hour and the weekday. A split by time uses the first.
    #[arg(long, value_name = "COL")]
    time: Vec<ColumnNames>,

    /// Columns to ignore.
    #[arg(long, value_name = "E,F")]
    ignore: Vec<ColumnNames>,

    /// Columns to keep although each alone leaks the label.
    #[arg(long, value_name = "G,H")]
    allow_leak: Vec<ColumnNames>,

    /// The roles in a file, whose keys are the options from --label to --allow-leak, which is allow_leak.
    #[arg(long, value_name = "FILE.toml")]
    columns: Option<PathBuf>,

    /// Read 3,5 as 3.5.
    #[arg(long)]
    decimal_comma: bool,

    #[command(flatten)]
    input: InputFlags,

    #[command(flatten)]
    bad_rows: BadRowFlags,

    /// The memory that the process may use while converting; the rest goes to disk [default: 2GiB]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,

    /// The directory for intermediate files [default: the dataset's, or for a bucket the temporary directory]
    #[arg(long = "scratch", value_name = "DIR")]
    scratch_directory: Option<PathBuf>,

    /// The number of threads to convert with [default: all cores]
    #[arg(long = "convert-threads", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    thread_count: Option<u16>,
}

impl ConvertFlags {
    pub fn read_options(&self, inputs: &[String]) -> Result<ConvertOptions> {
        Ok(ConvertOptions {
            inputs: inputs.into(),
            valid: self.valid.clone(),
            test: self.test.clone(),
            split: self.split,
            split_seed: self.split_seed.unwrap_or_default(),
            roles: self.read_roles()?,
            decimal_comma: self.decimal_comma,
            input_format: self.input.to_format(),
            max_bad_row_share: self.bad_rows.get_max_share(),
            parent_schema: None,
            overwrite: false,
        })
    }

    /// The roles in the `--columns` file, overridden by the flags.
    fn read_roles(&self) -> Result<ColumnRoles> {
        let read_file = |path: &PathBuf| {
            let parse_file = || parse_roles_file(&read_text(path)?);
            parse_file().with_context(|| format!("cannot read {}", path.display()))
        };
        let mut file_roles = self.columns.as_ref().map(read_file).transpose()?.unwrap_or_default();
        let (mut labels, histories) =
            (ColumnNames::flatten(&self.label), ColumnNames::flatten(&self.history));
        let histories: BTreeMap<_, _> =
            histories.iter().map(|pair| parse_history(pair)).collect::<Result<_>>()?;
        let feature_flags =
            [&self.numeric[..], &self.categorical, &self.list, &self.vector, &self.time, &self.ignore];
        let mut overridden_names = ColumnNames::flatten(&feature_flags.concat());
        overridden_names.extend(histories.keys().cloned());
        let merge_names = |mut file_names: Vec<String>, flag_names: &[ColumnNames]| {
            file_names.retain(|name| !overridden_names.contains(name));
            file_names.extend(ColumnNames::flatten(flag_names));
            file_names
        };
        file_roles.history.retain(|name, _| !overridden_names.contains(name));
        if !labels.is_empty() {
            (file_roles.label, file_roles.other_labels) = (Some(labels.remove(0)), labels);
        }
        Ok(ColumnRoles {
            label: file_roles.label,
            other_labels: file_roles.other_labels,
            group: self.group.clone().or(file_roles.group),
            list: merge_names(file_roles.list, &self.list),
            history: file_roles.history.into_iter().chain(histories).collect(),
            vector: merge_names(file_roles.vector, &self.vector),
            // The flag's come first, since a split by time uses the first.
            time: [ColumnNames::flatten(&self.time), merge_names(file_roles.time, &[])].concat(),
            weight: self.weight.clone().or(file_roles.weight),
            numeric: merge_names(file_roles.numeric, &self.numeric),
            categorical: merge_names(file_roles.categorical, &self.categorical),
            ignore: merge_names(file_roles.ignore, &self.ignore),
            allow_leak: [file_roles.allow_leak, ColumnNames::flatten(&self.allow_leak)].concat(),
        })
    }

    pub fn resolve_resources(&self) -> Result<ConvertResources> {
        let defaults = ConvertResources::default();
        let process_limit = self.memory_limit.map_or(defaults.memory_limit, |limit| limit.as_u64());
        ensure!(
            process_limit >= MIN_MEMORY_LIMIT.as_u64(),
            "--memory-limit must be at least {MIN_MEMORY_LIMIT}"
        );
        Ok(ConvertResources {
            // The allocator retains some of what is freed.
            memory_limit: (process_limit - PROGRAM_MEMORY.as_u64()) / 10 * 7,
            thread_count: self.thread_count.map_or(defaults.thread_count, usize::from),
            scratch_directory: self.scratch_directory.clone(),
        })
    }
}

fn parse_history(pair: &str) -> Result<(String, String)> {
    let (history, item) = pair.split_once('=').with_context(|| {
        format!("the history {pair} needs the column whose values it holds, as in {pair}=item_id")
    })?;
    Ok((history.trim().into(), item.trim().into()))
}

/// As in the flags, `label` and `time` may be one name or several, and `history` may be an array of `H=ITEM`.
fn parse_roles_file(text: &str) -> Result<ColumnRoles> {
    let mut table: toml::Table = text.parse()?;
    if let Some(Value::Array(labels)) = table.get("label").cloned()
        && let Some((main_label, other_labels)) = labels.split_first()
    {
        table.extend([
            ("label".into(), main_label.clone()),
            ("other_labels".into(), other_labels.to_vec().into()),
        ]);
    }
    if let Some(time @ Value::String(_)) = table.get_mut("time") {
        *time = vec![time.clone()].into();
    }
    if let Some(histories @ Value::Array(_)) = table.get_mut("history") {
        let pairs: Vec<String> = histories.clone().try_into()?;
        *histories = pairs.iter().map(|pair| parse_history(pair)).collect::<Result<BTreeMap<_, _>>>()?.into();
    }
    Ok(table.try_into()?)
}

/// Rejects `--valid held/*.csv` without quotes, where the shell makes all files but the first into training inputs.
pub fn reject_expanded_glob(matches: &ArgMatches) -> Result<()> {
    let list_values = |id| match matches.try_contains_id(id) {
        Ok(true) => Vec::from_iter(
            matches
                .indices_of(id)
                .into_iter()
                .flatten()
                .zip(matches.get_many::<String>(id).into_iter().flatten()),
        ),
        _ => Vec::new(),
    };
    let inputs = [list_values("inputs"), list_values("data")].concat();
    for flag in ["valid", "test"] {
        for (index, value) in list_values(flag) {
            let Some((_, next)) = inputs.iter().find(|(input_index, _)| *input_index == index + 1) else {
                continue;
            };
            // Where the flag comes before all inputs, only a later name in the same directory looks like a glob's.
            let is_sibling = Path::new(next).parent() == Path::new(value).parent() && value < *next;
            ensure!(
                !(inputs[0].0 < index || inputs.len() > 1 && is_sibling),
                "{next} follows --{flag} {value}, and would be trained on. To hold out several files, quote the \
                 glob or repeat --{flag}; to train on it, name it before the options"
            );
        }
    }
    Ok(())
}
