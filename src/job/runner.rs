//! Connects a job's coordinator, shards and worker. They may be in this process or in others.

use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam_channel::Sender;
use ferrofm_coordinator::shard::{self, ShardHandle, ShardMember};
use ferrofm_coordinator::{ClaimedRun, Driver, MemberRegistry};
use ferrofm_core::error::{ErrorKind, format_error_chain};
use ferrofm_core::memory::{MemoryUse, check_memory};
use ferrofm_core::{JobResources, Watchdog};
use ferrofm_proto::{Shutdown, command};
use ferrofm_run::{Summary, SupersededError, paths, read_summary};
use ferrofm_worker::{ParameterPlacement, Worker, WorkerOptions};
use tonic::service::Routes;

use super::monitoring::{add_live_page, collect_job_metrics, log_plan};
use super::options::{TrainJob, WorkerDeployment};
use super::replacement::replace_run;
use super::setup::{JobSetup, PreparedRun};
use crate::error::{self, ensure_usage};
use crate::rpc::RpcRuntime;
use crate::supervisor::Supervisor;

/// After an error, a coordinator lingers only long enough to tell the members that are connected.
const MAX_LINGER_AFTER_ERROR: Duration = Duration::from_millis(200);

/// Runs `job` to its end, from its last checkpoint if it has one. If it has already finished, nothing is written.
pub fn train_model(mut job: TrainJob) -> error::Result<Summary> {
    // Every other location of the job is derived from one of these.
    for location in
        std::iter::once(&mut job.output).chain(&mut job.init_from).chain(job.init_tables.values_mut())
    {
        *location = location.with_retry_timeout(job.timeout)?;
    }
    let (registry, watchdog) = (MemberRegistry::default(), Watchdog::new(job.timeout));
    let (stop_token, observer) = (job.stop_token.clone(), job.observer.clone());
    let (failure_sender, failures) = crossbeam_channel::unbounded();
    let supervisor = Supervisor {
        watchdog: watchdog.clone(),
        stop_token: &stop_token,
        failures,
        stop_task: &|| registry.interrupt_job(),
        handle_tick: &|| registry.get_status().iter().for_each(|status| observer.handle_status(status)),
    };
    let registry = registry.clone();
    Ok(supervisor.run_task(move || {
        JobRunner::new(&job, registry, watchdog, failure_sender)?.run_and_dismiss_members()
    })?)
}

/// Fields drop in order, so the listener closes before the shards go.
struct JobRunner<'a> {
    job: &'a TrainJob,
    setup: JobSetup<'a>,
    /// Present if the job listens.
    rpc: Option<RpcRuntime>,
    registry: MemberRegistry,
    local_shards: Vec<ShardHandle>,
    shard_count: u32,
    linger: Duration,
    resources: JobResources,
}

impl<'a> JobRunner<'a> {
    fn new(
        job: &'a TrainJob,
        registry: MemberRegistry,
        watchdog: Watchdog,
        failures: Sender<anyhow::Error>,
    ) -> Result<Self> {
        let (local_worker, remote_shard_count, linger) = match job.workers {
            WorkerDeployment::InProcess(options) => (Some(options), None, Duration::ZERO),
            WorkerDeployment::Remote { remote_shard_count, linger } => (None, remote_shard_count, linger),
        };
        let shard_count = remote_shard_count.unwrap_or(job.local_shard_count);
        // A checkpoint file's name has three digits for its shard.
        ensure_usage!(
            (1..=999).contains(&shard_count),
            "a job has 1 to 999 shards, and this one has {shard_count}"
        );
        ensure_usage!(
            local_worker.is_some() || job.listen_address.is_some(),
            "remote workers need option `listen`"
        );
        ensure_usage!(!job.timeout.is_zero(), "the timeout must be more than zero");
        let setup = JobSetup::new(job, local_worker)?;

        let resources = JobResources::new(job.thread_count, watchdog)?;
        let local_shard_count = if remote_shard_count.is_some() { 0 } else { shard_count };
        let local_shards =
            Vec::from_iter((0..local_shard_count).map(|_| ShardHandle::new(resources.clone())));
        let start_listener = |address: &String| {
            let routes =
                Routes::new(registry.create_service()).add_service(shard::create_service(&local_shards));
            let (router, registry) = (add_live_page(routes.into_axum_router(), &registry), registry.clone());
            let rpc = RpcRuntime::new(&job.credentials)?;
            rpc.start_listener(address, router, move || collect_job_metrics(&registry), failures).map(|_| rpc)
        };
        let rpc = job.listen_address.as_ref().map(start_listener).transpose()?;
        Ok(Self { job, setup, rpc, registry, local_shards, shard_count, linger, resources })
    }

    fn run_and_dismiss_members(self) -> Result<Summary> {
        let result = self.run_job();
        let (error, linger) = match &result {
            Ok(summary) => {
                self.job.observer.handle_summary(summary);
                (String::new(), self.linger)
            }
            // The job has not ended, so its members should wait for its next coordinator.
            Err(error)
                if error.is::<SupersededError>() || ErrorKind::from(error) == ErrorKind::Interrupted =>
            {
                return result;
            }
            Err(error) => (format_error_chain(error), self.linger.min(MAX_LINGER_AFTER_ERROR)),
        };
        self.registry.broadcast_command(command::Kind::Shutdown(Shutdown { error }));
        std::thread::sleep(linger);
        result
    }

    fn run_job(&self) -> Result<Summary> {
        let output = &self.job.output;
        if let Some(summary) = self.setup.find_summary_without_dataset()? {
            tracing::info!("{output} has finished already");
            return Ok(summary);
        }
        let PreparedRun { location, dataset, config, local_worker } = self.setup.prepare_run()?;
        let (is_pending, dataset_location) = (!location.is_same_file(output), dataset.location().clone());
        let summary = if let Some(summary) = read_summary(&location)? {
            tracing::info!("{location} has finished already");
            summary
        } else {
            if is_pending {
                tracing::info!("training in {location}, which replaces {output} when it has finished");
            }
            // A file of this name may be the user's own configuration, which must not be replaced.
            location.join(paths::CONFIG_FILE).create_if_absent(config.to_toml()?)?;
            let run = ClaimedRun::claim_run(
                location,
                config,
                dataset,
                self.job.init_from.as_ref(),
                &self.job.init_tables,
                &self.resources,
            )?;
            self.train_run(&run, local_worker)?
        };
        if is_pending {
            replace_run(output, &dataset_location)?;
        }
        Ok(summary)
    }

    fn train_run(&self, run: &ClaimedRun, local_worker: Option<WorkerOptions>) -> Result<Summary> {
        let Self { job, registry, local_shards, resources, .. } = self;
        self.check_memory(run, local_worker)?;
        log_plan(run);
        job.observer.handle_training_start().context("cannot start training")?;

        // The empty address stands for this process.
        let connector = match &self.rpc {
            Some(rpc) if local_shards.is_empty() => rpc.client.create_connector(""),
            _ => shard::create_local_connector(local_shards),
        };
        let shard_members =
            local_shards.iter().map(|handle| registry.spawn_local_member(ShardMember::new(handle, "")));
        let worker = local_worker
            .map(|options| Worker::new(options, connector.clone(), job.timeout, resources.clone()));
        let _members = shard_members
            .chain(worker.map(|worker| registry.spawn_local_member(worker)))
            .collect::<Result<Vec<_>>>()?;
        let driver = Driver {
            run,
            registry,
            resources,
            connector,
            shard_count: self.shard_count,
            checkpoint_interval: job.checkpoint_interval,
            write_reports: &|status| ferrofm_report::write_reports(status, &run.location),
        };
        let summary = driver.run_job();
        registry.close_local_sessions();
        summary?.ok_or_else(|| {
            ErrorKind::Interrupted.make_error("the job was interrupted: run it again to resume")
        })
    }

    /// A member in another process checks its own memory when it is given work.
    fn check_memory(&self, run: &ClaimedRun, local_worker: Option<WorkerOptions>) -> Result<()> {
        let config = &run.plan.config;
        let mut usages = Vec::from_iter(
            (!self.local_shards.is_empty()).then(|| shard::estimate_memory(config, &run.graph, 1)),
        );
        if let Some(options) = local_worker {
            let device = options
                .open_device()
                .context("cannot open the run's device (option `device` chooses another)")?;
            if device.is_cuda() && options.parameter_placement != ParameterPlacement::Shards {
                let description = "the shards' undo log, in case a commit is cut short: use option `parameter_placement` shards";
                usages.extend(usages.first().map(|tables| MemoryUse { bytes: tables.bytes, description }));
            }
            let (features, micro_batch_count) = (run.get_features(), config.train.micro_batch_count);
            usages.extend(ferrofm_worker::estimate_memory(
                config,
                &run.graph,
                &run.dataset,
                features,
                device,
                micro_batch_count,
                &self.resources,
            ));
        }
        check_memory(&usages)
    }
}
