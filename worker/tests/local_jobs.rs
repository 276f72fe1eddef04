//! Complete jobs within one process. The test counts the process's threads, so it is alone in its binary.
#![cfg(target_os = "linux")]

use std::path::Path;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ferrofm_coordinator::shard::{ShardHandle, ShardMember, create_local_connector};
use ferrofm_coordinator::{ClaimedRun, Driver, MemberRegistry};
use ferrofm_core::{JobResources, Watchdog};
use ferrofm_datasets::Dataset;
use ferrofm_engine::DeviceChoice;
use ferrofm_proto::shards::{ShardConnection, ShardConnector};
use ferrofm_run::paths::DATASET_DIRECTORY;
use ferrofm_run::{Claim, RunMetadata, SavedModel, SupersededError};
use ferrofm_storage::Location;
use ferrofm_worker::{Worker, WorkerOptions};

/// What happens when the worker first connects to a shard.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Interrupt,
    Takeover,
    /// The job fails while the worker waits for a shard that never responds.
    FailureWithSilentShard,
}

/// Trains the job of the stored-format fixture in `location`. Returns the model's hash, or `None` if
/// interrupted.
fn train_model(location: &Location, shard_count: u32, fault: Option<Fault>) -> Result<Option<String>> {
    let fixture =
        Location::from_path(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/jobs/formats/2/run"))?;
    let (metadata, dataset) =
        (RunMetadata::read(&fixture)?.unwrap(), Dataset::open(&fixture.join(DATASET_DIRECTORY))?);
    metadata.create_or_validate_run(location, &[])?;
    let (resources, registry) = (JobResources::new(2, Watchdog::default())?, MemberRegistry::default());
    let run = ClaimedRun::claim_run(
        location.clone(),
        metadata.config,
        dataset,
        None,
        &Default::default(),
        &resources,
    )?;

    let handles = Vec::from_iter((0..shard_count).map(|_| ShardHandle::new(resources.clone())));
    let connector = create_local_connector(&handles);
    let worker_connector = add_fault(connector.clone(), fault, registry.clone(), location.clone());
    let options = WorkerOptions { device: DeviceChoice::Cpu, ..WorkerOptions::default() };
    let worker = Worker::new(options, worker_connector, Duration::MAX, resources.clone());
    let mut members = vec![registry.spawn_local_member(worker)?];
    for handle in &handles {
        members.push(registry.spawn_local_member(ShardMember::new(handle, ""))?);
    }
    let driver = Driver {
        run: &run,
        registry: &registry,
        resources: &resources,
        connector,
        shard_count,
        checkpoint_interval: Duration::from_secs(60),
        write_reports: &|_| Ok(()),
    };
    let result = driver.run_job();
    registry.close_local_sessions();
    let Some(summary) = result? else { return Ok(None) };
    assert_eq!(SavedModel::open(location, &resources)?.manifest.sha256, summary.model_sha256);
    Ok(Some(summary.model_sha256))
}

fn add_fault(
    connector: ShardConnector,
    fault: Option<Fault>,
    registry: MemberRegistry,
    run: Location,
) -> ShardConnector {
    let once = Once::new();
    Arc::new(move |address| {
        once.call_once(|| match fault {
            Some(Fault::Interrupt) => registry.interrupt_job(),
            Some(Fault::Takeover) => drop(Claim::acquire_run(&run).unwrap()),
            Some(Fault::FailureWithSilentShard) | None => {}
        });
        if fault != Some(Fault::FailureWithSilentShard) {
            return connector(address);
        }
        let registry = registry.clone();
        let send_request = Box::new(move |_| registry.fail_job(anyhow!("injected failure")));
        ShardConnection { send_request, responses: crossbeam_channel::never() }
    })
}

fn count_threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

/// The kernel lists a joined thread until it has released the thread's resources, which takes a moment.
fn assert_thread_count(expected_count: usize) {
    let deadline = Instant::now() + Duration::from_secs(5);
    while count_threads() != expected_count && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(count_threads(), expected_count);
}

#[test]
fn jobs_share_a_process_and_leave_no_thread_however_they_end() {
    let (directory, initial_thread_count) = (tempfile::tempdir().unwrap(), count_threads());
    let runs = Location::from_path(directory.path()).unwrap();

    let [first_hash, second_hash] = std::thread::scope(|scope| {
        let jobs = [(runs.join("first"), 1), (runs.join("second"), 3)];
        let threads =
            jobs.map(|(run, shard_count)| scope.spawn(move || train_model(&run, shard_count, None)));
        threads.map(|thread| thread.join().unwrap().unwrap().unwrap())
    });
    assert_eq!(first_hash, second_hash);
    assert_thread_count(initial_thread_count);

    let run = runs.join("faulty");
    let error = train_model(&run, 2, Some(Fault::FailureWithSilentShard)).unwrap_err();
    assert_eq!(error.to_string(), "injected failure");
    assert_thread_count(initial_thread_count);

    assert!(train_model(&run, 2, Some(Fault::Takeover)).unwrap_err().is::<SupersededError>());
    assert_thread_count(initial_thread_count);

    assert_eq!(train_model(&run, 2, Some(Fault::Interrupt)).unwrap(), None);
    assert_thread_count(initial_thread_count);

    assert_eq!(train_model(&run, 1, None).unwrap(), Some(first_hash));
    assert_thread_count(initial_thread_count);
    rayon::ThreadPoolBuilder::new().build_global().expect("no job has started Rayon's global pool");
}
