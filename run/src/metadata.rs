//! What identifies a run, and the state that it starts from.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use ferrofm_config::Config;
use ferrofm_core::error::ErrorKind;
use ferrofm_datasets::Features;
use ferrofm_storage::Location;
use serde::{Deserialize, Serialize};

use crate::checksummed_json::{encode_with_checksum, read_json};
use crate::claim::Claim;
use crate::paths::{
    CHECKPOINT_DIRECTORY, GENERATION_DIRECTORY, INITIAL_STATE_FILE, METADATA_FILE, MODEL_DIRECTORY,
    STATUS_FILE, SUMMARY_FILE, WARM_START_DIRECTORY,
};
use crate::tensor_file::TensorFile;

/// The directories that a job writes in its run, other than the dataset and the reports.
pub(crate) const JOB_DIRECTORIES: [&str; 4] =
    [GENERATION_DIRECTORY, MODEL_DIRECTORY, CHECKPOINT_DIRECTORY, WARM_START_DIRECTORY];

/// `run.json`: what a job must match to resume the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunMetadata {
    /// The settings that the user gave. The same settings resolve to `config` even if the defaults have
    /// changed.
    #[serde(rename = "given")]
    pub settings_json: String,
    pub config: Config,
    /// The dataset's fingerprint.
    pub fingerprint: String,
    /// The hash of the model that the run starts from.
    pub init_from: Option<String>,
    /// By column, the checksum of the file that its table starts from.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub init_tables: BTreeMap<String, String>,
    /// The locations of the dataset and of `init_from`, which identify a repeated job after they have been
    /// deleted.
    #[serde(default)]
    pub dataset_location: Option<String>,
    #[serde(default)]
    pub init_from_location: Option<String>,
    /// The kind of device on which `train` started the run. Under option `device` auto it resumes on that.
    #[serde(default)]
    pub device: Option<String>,
}

/// The directory holds a different run than the job describes. Its kind is [`ErrorKind::Usage`].
#[derive(Debug, thiserror::Error)]
#[error(
    "{run} holds a different run: {}. Choose another option `out`, or give option `overwrite`",
    differences.join("; ")
)]
pub struct RunMismatchError {
    run: String,
    differences: Vec<String>,
}

impl RunMetadata {
    pub fn read(run: &Location) -> Result<Option<Self>> {
        read_json(&run.join(METADATA_FILE))
    }

    /// Fails with a [`RunMismatchError`] unless this stored metadata describes the same run as `requested`.
    pub fn check_match(&self, run: &Location, requested: &Self) -> Result<()> {
        let mut differences = self.config.list_differences(&requested.config);
        if self.fingerprint != requested.fingerprint {
            differences.insert(0, "the dataset differs".into());
        }
        if self.init_from != requested.init_from {
            differences.insert(0, "option `init_from` names another model".into());
        }
        if self.init_tables != requested.init_tables {
            differences.insert(0, "option `init_table` gives other vectors".into());
        }
        ensure!(
            differences.is_empty(),
            ErrorKind::Usage.tag_error(RunMismatchError { run: run.to_string(), differences })
        );
        Ok(())
    }

    /// Writes this metadata to `run`, or checks that the stored one matches. Returns the stored one.
    /// `report_names` are the other files and directories that the job will write in `run`.
    pub fn create_or_validate_run(&self, run: &Location, report_names: &[&str]) -> Result<Self> {
        if Self::read(run)?.is_none() {
            for name in [INITIAL_STATE_FILE, STATUS_FILE, SUMMARY_FILE]
                .iter()
                .chain(&JOB_DIRECTORIES)
                .chain(report_names)
            {
                // The metadata is read again, because another coordinator may have just created the same run.
                ensure!(
                    !run.join(name).exists()? || Self::read(run)?.is_some(),
                    ErrorKind::Usage.make_error(format!(
                        "{run} is not a run, but holds {name}: choose another option `out`"
                    ))
                );
            }
            run.join(METADATA_FILE).create_if_absent(encode_with_checksum(self)?)?;
        }
        let stored =
            Self::read(run)?.with_context(|| format!("{run} was deleted while it was being created"))?;
        stored.check_match(run, self)?;
        Ok(stored)
    }
}

/// `start.json`: what was derived from the data before the first step.
#[derive(Serialize, Deserialize)]
pub struct InitialState {
    pub features: Features,
    /// The parameters at step 0 after a warm start. Empty if they are the seeded initial values.
    #[serde(rename = "origin")]
    pub warm_start_files: Vec<TensorFile>,
    /// The number of updates in the dense optimiser state of `warm_start_files`.
    #[serde(default, rename = "prior_dense_steps")]
    pub prior_dense_step_count: u64,
}

impl InitialState {
    pub fn read(run: &Location) -> Result<Option<Self>> {
        read_json(&run.join(INITIAL_STATE_FILE))
    }

    pub fn write(&self, claim: &Claim) -> Result<()> {
        claim.check_ownership()?;
        claim.run.join(INITIAL_STATE_FILE).write(encode_with_checksum(self)?)
    }
}

/// Whether `run` has its initial state, and so no longer needs the run that it was warm-started from.
pub fn has_initial_state(run: &Location) -> Result<bool> {
    run.join(INITIAL_STATE_FILE).exists()
}
