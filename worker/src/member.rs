//! A worker as a member of a job: it executes the coordinator's commands, and decides which errors to retry.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ferrofm_core::error::ErrorKind;
use ferrofm_core::memory::check_memory;
use ferrofm_core::{FencingToken, JobResources};
use ferrofm_datasets::MicroBatchReader;
use ferrofm_engine::{ModelRunner, count_parts};
use ferrofm_proto::member::{Member, Session};
use ferrofm_proto::register_request::Role;
use ferrofm_proto::shards::{ShardConnector, ShardError, ShardGroup};
use ferrofm_proto::{
    CommandFailure, EvaluateRowGroups, JobSpec, MemberEvent, StepTimings, TrainSteps, WorkerRole, command,
    member_event,
};

use crate::evaluate::Evaluator;
use crate::job::WorkerJob;
use crate::memory::estimate_memory;
use crate::options::{ParameterPlacement, WorkerOptions};
use crate::resident::{Capacity, ResidentTrainer};
use crate::train::Trainer;

/// What a worker has computed, for its metrics endpoint.
#[derive(Default)]
pub struct WorkerCounters {
    pub step_count: AtomicU64,
    pub row_count: AtomicU64,
}

pub struct Worker {
    pub counters: Arc<WorkerCounters>,
    options: WorkerOptions,
    connector: ShardConnector,
    resources: JobResources,
    /// How long it keeps retrying while it can reach the coordinator but not the shards.
    retry_timeout: Duration,
    /// The start of the first command that has failed since the last successful one.
    first_failure_time: Option<Instant>,
    job: Option<JobContext>,
    /// The connections of the last command, if it succeeded.
    shards: Option<ShardGroup>,
}

/// What a worker sets up once per job.
struct JobContext {
    job: WorkerJob,
    /// Its placement becomes `Shards` if the parameters do not fit on the device.
    options: WorkerOptions,
    trainer: Trainer<MicroBatchReader, ModelRunner>,
    /// Created for the first assignment of every micro-batch.
    resident: Option<ResidentTrainer>,
}

impl Worker {
    pub fn new(
        options: WorkerOptions,
        connector: ShardConnector,
        retry_timeout: Duration,
        resources: JobResources,
    ) -> Self {
        Self {
            counters: Arc::default(),
            options,
            connector,
            resources,
            retry_timeout,
            first_failure_time: None,
            job: None,
            shards: None,
        }
    }

    /// Calls `execute` with connections to `shard_addresses`. Reports a shard RPC error to the coordinator,
    /// which retries. Any other error is fatal to this worker.
    fn execute_command(
        &mut self,
        fencing_token: FencingToken,
        shard_addresses: &[String],
        session: &Session,
        execute: impl FnOnce(&mut JobContext, &ShardGroup) -> Result<()> + Send,
    ) -> Result<()> {
        let job = self.job.as_mut().context("the coordinator sent a command before the job")?;
        ensure!(!shard_addresses.is_empty(), "the coordinator sent a command without shard addresses");
        let start = Instant::now();
        let reusable_shards = self.shards.take().filter(|shards| shards.addresses() == shard_addresses);
        let shards = reusable_shards.unwrap_or_else(|| ShardGroup::connect(&self.connector, shard_addresses));
        // The command runs on a thread of the pool, which then takes part in each parallel loop without a
        // hand-off.
        let Err(error) = self.resources.thread_pool().install(|| execute(job, &shards)) else {
            (self.shards, self.first_failure_time) = (Some(shards), None);
            return Ok(());
        };
        drop(shards);
        if session.cancellation.is_cancelled() {
            return Ok(());
        }
        let Some(shard_error) = ShardError::find_retryable(&error) else { return Err(error) };
        let failure = CommandFailure { message: shard_error.to_string(), is_stale: shard_error.is_stale };
        if !failure.is_stale && self.first_failure_time.get_or_insert(start).elapsed() >= self.retry_timeout {
            return Err(error.context("cannot work with the shards"));
        }
        (session.send_event)(MemberEvent::new(fencing_token, member_event::Kind::CommandFailed(failure)));
        Ok(())
    }
}

impl Member for Worker {
    fn accept_job(&mut self, spec: &JobSpec) -> Result<Role> {
        (self.shards, self.first_failure_time) = (None, None);
        let context = match self.job.take().filter(|context| context.job.spec == *spec) {
            Some(context) => context,
            None => self
                .resources
                .thread_pool()
                .install(|| JobContext::new(spec, self.options, &self.resources))?,
        };
        let WorkerJob { device, platform, config, .. } = &self.job.insert(context).job;
        let part_count =
            count_parts(config.train.batch_size.div_ceil(config.train.micro_batch_count) as usize);
        let thread_count = self.resources.thread_pool().current_num_threads();
        let concurrency = if device.is_cuda() { 1 } else { thread_count.div_ceil(part_count) };
        Ok(Role::Worker(WorkerRole { platform: platform.clone(), concurrency: concurrency as u32 }))
    }

    fn handle_command(&mut self, command: command::Kind, session: &Session) -> Result<()> {
        match command {
            command::Kind::TrainSteps(assignment) => {
                let (fencing_token, counters) = (assignment.get_fencing_token(), self.counters.clone());
                self.execute_command(fencing_token, &assignment.shard_addresses, session, |job, shards| {
                    let timings = job.train_steps(&assignment, shards, session, &counters)?;
                    (session.send_event)(MemberEvent::new(
                        fencing_token,
                        member_event::Kind::StepsTrained(timings),
                    ));
                    Ok(())
                })
            }
            command::Kind::EvaluateRowGroups(assignment) => self.execute_command(
                assignment.get_fencing_token(),
                &assignment.shard_addresses,
                session,
                |job, shards| job.evaluate_row_groups(&assignment, shards, session),
            ),
            _ => bail!("the worker received a command for a shard"),
        }
    }
}

impl JobContext {
    fn new(spec: &JobSpec, options: WorkerOptions, resources: &JobResources) -> Result<Self> {
        let job = WorkerJob::from_spec(spec, options, resources)?;
        let model = ModelRunner::new(&job.graph, job.device, job.config.train.precision)?;
        let trainer = Trainer::new(job.step_config.clone(), model, resources.watchdog().clone());
        Ok(Self { job, options, trainer, resident: None })
    }

    /// Does nothing unless the parameters can be on the device, and are not yet.
    fn create_resident_trainer(&mut self) -> Result<()> {
        let Self { job, options, resident, .. } = self;
        if resident.is_some()
            || !job.device.is_cuda()
            || options.parameter_placement == ParameterPlacement::Shards
        {
            return Ok(());
        }
        match Capacity::new(job, job.device.query_free_memory()?, options.device_memory) {
            Ok(capacity) => *resident = Some(ResidentTrainer::new(job, capacity)?),
            Err(error) if options.parameter_placement == ParameterPlacement::Worker => {
                bail!(ErrorKind::Usage.make_error(format!("the parameters cannot be on the worker: {error}")))
            }
            Err(error) => {
                tracing::warn!("the parameters stay on the shards, which is slower: {error}");
                options.parameter_placement = ParameterPlacement::Shards;
            }
        }
        Ok(())
    }

    fn train_steps(
        &mut self,
        assignment: &TrainSteps,
        shards: &ShardGroup,
        session: &Session,
        counters: &WorkerCounters,
    ) -> Result<StepTimings> {
        let record_step = |example_count| {
            counters.step_count.fetch_add(1, Ordering::Relaxed);
            counters.row_count.fetch_add(example_count as u64, Ordering::Relaxed);
        };
        let micro_batch_count = assignment.get_micro_batch_range().len();
        if micro_batch_count == self.job.config.train.micro_batch_count as usize {
            self.create_resident_trainer()?;
            if let Some(resident) = &mut self.resident {
                return resident.train_steps(
                    &self.job,
                    assignment,
                    shards,
                    &session.cancellation,
                    record_step,
                );
            }
        }
        let WorkerJob { config, graph, dataset, features, device, resources, .. } = &self.job;
        if micro_batch_count > self.trainer.count_micro_batches() {
            check_memory(&estimate_memory(
                config,
                graph,
                dataset,
                features,
                *device,
                micro_batch_count as u32,
                resources,
            ))?;
        }
        self.trainer.start_assignment(assignment, |index| {
            MicroBatchReader::new(dataset.clone(), features.clone(), config, index.0)
        })?;
        self.trainer.run_steps(shards, &session.cancellation, record_step)
    }

    fn evaluate_row_groups(
        &mut self,
        assignment: &EvaluateRowGroups,
        shards: &ShardGroup,
        session: &Session,
    ) -> Result<()> {
        let Self { job, trainer, resident, .. } = self;
        if let Some(resident) = resident
            && resident.evaluate_row_groups(job, assignment, shards, session)?
        {
            return Ok(());
        }
        let evaluator = Evaluator {
            dataset: &job.dataset,
            features: &job.features,
            input_spec: &job.graph.input_spec,
            model: &mut trainer.model,
            watchdog: job.resources.watchdog(),
        };
        evaluator.evaluate_row_groups(assignment, shards, session)
    }
}
