//! One shard's lookups and updates, called directly and over gRPC on loopback.
//!
//! The ids are uniform over tables far larger than the caches, which is the worst case. To measure one core,
//! with the client on the same core: `taskset -c 0 cargo bench --bench shard`.

use std::sync::LazyLock;

use divan::Bencher;
use divan::counter::ItemsCount;
use ferrofm_config::{Config, ModelKind};
use ferrofm_coordinator::shard::{self, Shard, ShardHandle, ShardJob};
use ferrofm_core::random::{Purpose, Seed};
use ferrofm_core::{InputSpec, JobResources, ShardIndex, Watchdog};
use ferrofm_models::Graph;
use ferrofm_proto::member::Cancellation;
use ferrofm_proto::net::{Credentials, Listener, RpcClient};
use ferrofm_proto::packed::pack_values;
use ferrofm_proto::routing::ShardRouting;
use ferrofm_proto::shards::ShardGroup;
use ferrofm_proto::{GradientPush, LoadCheckpoint, MicroBatchGradient, PushPullRequest, StepStatistics};
use tokio::runtime::Runtime;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const TABLE_COUNT: u32 = 26;
const TABLE_ROW_COUNT: u32 = 400_000;
/// The distinct rows per table and step, about as many as in a batch of 4,096.
const STEP_ROW_COUNT: u32 = 1000;
const EMBEDDING_DIM: usize = 16;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

fn main() {
    divan::main();
}

fn connect_directly(handle: ShardHandle) -> ShardGroup {
    ShardGroup::connect(&shard::create_local_connector(&[handle]), &[String::new()])
}

fn connect_over_grpc(handle: ShardHandle) -> ShardGroup {
    let credentials = Credentials::default();
    let listener = RUNTIME.block_on(Listener::bind("127.0.0.1:0", &credentials)).unwrap();
    let address = listener.address.to_string();
    RUNTIME.spawn(listener.serve_routes(tonic::service::Routes::new(shard::create_service(&[handle]))));
    ShardGroup::connect(
        &RpcClient { runtime: RUNTIME.handle().clone(), credentials }.create_connector(""),
        &[address],
    )
}

fn measure_requests(
    bencher: Bencher,
    connect: fn(ShardHandle) -> ShardGroup,
    should_pull: bool,
    should_push: bool,
) {
    let mut config = Config::default();
    (config.model.kind, config.model.embedding_dim, config.train.micro_batch_count) =
        (ModelKind::Fm, EMBEDDING_DIM, 1);
    let input_spec = InputSpec::from_shape(&[TABLE_ROW_COUNT; TABLE_COUNT as usize], EMBEDDING_DIM, 0);
    let graph = Graph::new(&config.model, &input_spec).unwrap();
    let resources = JobResources::new(0, Watchdog::default()).unwrap();
    let handle = ShardHandle::new(resources.clone());
    let job = ShardJob {
        config,
        graph,
        step_count: 1 << 30,
        positive_rates: vec![0.5],
        prior_dense_step_count: 0,
        resources,
    };
    handle.install_shard(
        Shard::new(&job, &LoadCheckpoint { shard_count: 1, ..LoadCheckpoint::default() }).unwrap(),
    );
    let shards = connect(handle);

    let table_offsets = Vec::from_iter((0..=TABLE_COUNT).map(|table_index| table_index * STEP_ROW_COUNT));
    let sample_indices = |batch_index| {
        let seed = Seed::new(batch_index, Purpose::Tests);
        let ids = (0..TABLE_COUNT * STEP_ROW_COUNT)
            .map(|index| seed.fold_in(index.into()).sample_index(TABLE_ROW_COUNT.into()) as u32);
        ShardRouting::new(&input_spec.tables, &Vec::from_iter(ids), &table_offsets, 1)
            .get_indices(ShardIndex(0))
    };
    let batches = Vec::from_iter((0..256).map(sample_indices));
    let rows = pack_values(vec![0.01f32; (TABLE_COUNT * STEP_ROW_COUNT) as usize * (EMBEDDING_DIM + 1)]);
    let dense = pack_values(vec![0.0f32; job.graph.layout.dense_len]);
    let statistics = Some(StepStatistics { example_count: 1, ..StepStatistics::default() });
    let (mut step, cancellation) = (0, Cancellation::default());
    bencher.counter(ItemsCount::new(TABLE_COUNT * STEP_ROW_COUNT)).bench_local(|| {
        step += 1;
        let indices = Some(batches[(step - 1) % batches.len()].clone());
        let request = PushPullRequest {
            step: if should_push { step as u64 } else { 0 },
            push: should_push.then(|| GradientPush {
                start_micro_batch_index: 0,
                micro_batches: vec![MicroBatchGradient { statistics, indices, rows: rows.clone() }],
                dense_sums: vec![dense.clone()],
            }),
            row_pulls: Vec::from_iter(should_pull.then(|| batches[step % batches.len()].clone())),
            ..PushPullRequest::default()
        };
        shards.send_requests(|_| request.clone());
        shards.receive_responses(&cancellation).unwrap()
    });
}

#[divan::bench(sample_count = 300)]
fn look_up(bencher: Bencher) {
    measure_requests(bencher, connect_directly, true, false);
}

#[divan::bench(sample_count = 300)]
fn update(bencher: Bencher) {
    measure_requests(bencher, connect_directly, false, true);
}

#[divan::bench(sample_count = 300)]
fn look_up_and_update(bencher: Bencher) {
    measure_requests(bencher, connect_directly, true, true);
}

#[divan::bench(sample_count = 300)]
fn look_up_and_update_over_grpc(bencher: Bencher) {
    measure_requests(bencher, connect_over_grpc, true, true);
}
