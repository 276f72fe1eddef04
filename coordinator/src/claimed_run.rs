//! A run that this process coordinates.

use std::collections::BTreeMap;

use anyhow::Result;
use ferrofm_config::{Config, ModelKind};
use ferrofm_core::JobResources;
use ferrofm_datasets::{Dataset, DatasetSplit, Features};
use ferrofm_models::Graph;
use ferrofm_proto::JobSpec;
use ferrofm_run::paths::VOCABULARY_DIRECTORY;
use ferrofm_run::{Claim, InitialState, Plan};
use ferrofm_storage::Location;

use crate::initial_tables::write_initial_tables;
use crate::warm_start::create_warm_start_state;

pub struct ClaimedRun {
    pub location: Location,
    pub dataset: Dataset,
    pub plan: Plan,
    pub graph: Graph,
    pub(crate) initial_state: InitialState,
    pub(crate) claim: Claim,
}

impl ClaimedRun {
    /// Takes over the run at `location`, whose metadata exists. Any other coordinator of it stops when it
    /// notices.
    ///
    /// If the run has no initial state yet, it is created: from `parent_run`'s model, or else from `dataset`
    /// alone. `table_files` then initialise the tables of their columns.
    pub fn claim_run(
        location: Location,
        config: Config,
        dataset: Dataset,
        parent_run: Option<&Location>,
        table_files: &BTreeMap<String, Location>,
        resources: &JobResources,
    ) -> Result<Self> {
        // The dataset's parallel loops run on the job's pool.
        resources.thread_pool().install(|| {
            dataset.verify_vocabularies()?;
            let claim = Claim::acquire_run(&location)?;
            let mut initial_state = match InitialState::read(&location)? {
                Some(initial_state) => initial_state,
                None => {
                    let mut initial_state = match parent_run {
                        Some(parent_run) => create_warm_start_state(
                            parent_run,
                            &claim,
                            &config,
                            &dataset,
                            resources.watchdog(),
                        )?,
                        None => InitialState {
                            features: Features::fit_to_dataset(&dataset, &config.features)?,
                            warm_start_files: Vec::new(),
                            prior_dense_step_count: 0,
                        },
                    };
                    let (features, watchdog) = (&initial_state.features, resources.watchdog());
                    let files =
                        write_initial_tables(table_files, &claim, &config, features, &dataset, watchdog)?;
                    initial_state.warm_start_files.extend(files);
                    initial_state.write(&claim)?;
                    initial_state
                }
            };
            initial_state.features.relocate_vocabularies(&location.join(VOCABULARY_DIRECTORY));
            let graph = Graph::new(
                &config.model,
                &initial_state.features.build_input_spec(config.model.get_table_dim()),
            )?;
            if config.model.kind == ModelKind::Din && graph.history_scorers.is_empty() {
                tracing::warn!("no column is a history, so din is the same as deepfm: see option `history`");
            }
            let plan = Plan::new(config, &dataset, &graph.input_spec)?;
            Ok(Self { location, dataset, plan, graph, initial_state, claim })
        })
    }

    pub fn get_features(&self) -> &Features {
        &self.initial_state.features
    }

    pub(crate) fn build_job_spec(&self) -> Result<JobSpec> {
        Ok(JobSpec {
            config_json: serde_json::to_string(&self.plan.config)?,
            input_spec_json: serde_json::to_string(&self.graph.input_spec)?,
            features_json: serde_json::to_string(self.get_features())?,
            dataset_location: self.dataset.location().to_string(),
            dataset_fingerprint: self.plan.fingerprint.clone(),
            run_location: self.location.to_string(),
            step_count: self.plan.step_count,
            positive_rates: self.dataset.get_positive_rates(DatasetSplit::Train),
            prior_dense_step_count: self.initial_state.prior_dense_step_count,
            generation: self.claim.generation,
            claim_token: self.claim.token.clone(),
        })
    }
}
