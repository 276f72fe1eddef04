//! Pulls the finished model from the shards, and saves it in the run.

use std::sync::Arc;

use anyhow::Result;
use ferrofm_config::WireDtype;
use ferrofm_core::{FencingToken, JobResources};
use ferrofm_proto::PushPullRequest;
use ferrofm_proto::member::Cancellation;
use ferrofm_proto::routing::ShardRouting;
use ferrofm_proto::shards::ShardGroup;
use ferrofm_run::paths::VOCABULARY_DIRECTORY;
use ferrofm_run::tensor_file::{ClaimedStore, TensorFile};
use ferrofm_run::{ModelManifest, ModelWriter};

use crate::claimed_run::ClaimedRun;

/// Saves the model that `shards` hold at `step`, with its vocabularies and its manifest. Returns the model's
/// hash.
pub fn export_model(
    run: &ClaimedRun,
    shards: &ShardGroup,
    fencing_token: FencingToken,
    step: u64,
    resources: &JobResources,
) -> Result<String> {
    let store = Arc::new(ClaimedStore { claim: run.claim.clone(), watchdog: resources.watchdog().clone() });
    let (files, sha256) =
        pull_model(shards, fencing_token, step, ModelWriter { graph: &run.graph, store, resources })?;

    run.claim.check_ownership()?;
    let vocabularies = run.location.join(VOCABULARY_DIRECTORY);
    let manifest = ModelManifest {
        config: run.plan.config.clone(),
        features: resources
            .thread_pool()
            .install(|| run.get_features().save_vocabularies(&run.dataset, &vocabularies))?,
        sha256,
        step,
        prior_dense_step_count: run.initial_state.prior_dense_step_count,
        files,
    };
    manifest.write(&run.claim)?;
    Ok(manifest.sha256)
}

/// Streams the parameters that `shards` hold at `step` through `writer`. Returns the files and the model's
/// hash.
///
/// A failed call to a shard gives a [`ShardError`](ferrofm_proto::shards::ShardError).
pub fn pull_model(
    shards: &ShardGroup,
    fencing_token: FencingToken,
    step: u64,
    writer: ModelWriter,
) -> Result<(Vec<TensorFile>, String)> {
    let (graph, cancellation) = (writer.graph, Cancellation::default());
    let create_request = |shard_index| PushPullRequest {
        is_full_precision: true,
        ..PushPullRequest::new(fencing_token, shard_index, step)
    };

    let mut dense = vec![0.0; graph.layout.dense_len];
    shards.send_requests(|shard_index| PushPullRequest {
        should_pull_dense: true,
        ..create_request(shard_index)
    });
    shards.receive_responses(&cancellation)?.gather_dense(WireDtype::Fp32, &mut dense)?;

    writer.write_parameters(&dense, |ids, table_offsets| {
        let routing =
            ShardRouting::new(&graph.input_spec.tables, ids, table_offsets, shards.addresses().len());
        shards.send_requests(|shard_index| PushPullRequest {
            row_pulls: vec![routing.get_indices(shard_index)],
            ..create_request(shard_index)
        });
        shards
            .receive_responses(&cancellation)?
            .gather_rows(0, &routing, WireDtype::Fp32)
            .map(|rows| rows.to_vec())
    })
}
