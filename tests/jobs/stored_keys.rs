//! Every released name keeps its spelling: the files that are stored and their keys, enum variants, columns
//! and tensors, the keys of `--json` output, metric names, flags and environment variables. `golden/` has the
//! listings.

mod listing;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, Decimal128Array, FixedSizeBinaryArray, RecordBatch, UInt8Array};
use arrow_schema::{Field, Schema};

use self::listing::{Listing, read_safetensors_header};
use crate::click_logs::{build_csv, build_plain_csv, encode_parquet, generate_rows};
use crate::cluster::{COORDINATOR, Cluster};
use crate::{TestDirectory, copy_directory, send_http_get};

/// Together these runs use every block, and every variant of every enum in the configuration that needs no
/// GPU.
const RUN_OPTIONS: [(&str, &str); 9] = [
    ("deepfm", "--set model.batch_norm=true --set features.buckets=quantile"),
    ("xdeepfm", "--set model.cin=[4,4] --set model.cin_activation=relu --set model.head=concat"),
    ("lr", "--set sparse.optimizer=adagrad --set features.values=log --set train.schedule=constant"),
    ("fm", "--set features.values=log-keras --set train.schedule=plateau"),
    ("dnn", "--set features.values=none --set features.buckets=log-squared --set train.wire=bf16"),
    ("wide-deep", "--set features.values=standard --set model.first_order=embeddings"),
    ("pnn", r#"--set features.values=min-max --set model.values_feed=["projection"]"#),
    ("dcn-v2", "--set sparse.optimizer=adam --set features.values=log-standard"),
    ("fnn", "--init-from fm"),
];
const TINY_MODEL: &str = "--lanes 2 --max-steps 8 --set model.width=2 --set model.mlp=[4,3]";

/// Builds a log with sample weights, missing numbers and rare categories, some of them only in the held-out
/// rows.
fn build_weighted_csv(seed: u64) -> String {
    build_csv(seed, 500, "weight,price,shop,user,note", |row| {
        let price = if row.index % 10 == 0 { String::new() } else { row.signal.to_string() };
        let (shop, user) = ((row.noise * 8.0) as u8, (row.noise * 300.0) as u16);
        format!("{},{price},s{shop},u{user},n", 1 + row.index % 3)
    })
}

/// Builds a Parquet log with the logical types that a dataset's schema records.
fn build_typed_parquet() -> Vec<u8> {
    let labels = UInt8Array::from_iter_values(generate_rows(0, 100).map(|row| row.label));
    let prices = Decimal128Array::from_iter_values((0..100).map(|index| index % 7));
    let users = FixedSizeBinaryArray::try_from_iter((0..100).map(|index| [index % 5; 16])).unwrap();
    let columns: Vec<ArrayRef> =
        vec![Arc::new(labels), Arc::new(prices.with_precision_and_scale(9, 2).unwrap()), Arc::new(users)];
    let make_field = |name, index: usize| Field::new(name, columns[index].data_type().clone(), false);
    let uuid_metadata = HashMap::from([("ARROW:extension:name".to_owned(), "arrow.uuid".to_owned())]);
    let fields = vec![
        make_field("label", 0),
        make_field("price", 1),
        make_field("user", 2).with_metadata(uuid_metadata),
    ];
    encode_parquet(&RecordBatch::try_new(Arc::new(Schema::new(fields)), columns).unwrap())
}

#[test]
fn stored_files_and_json_output_keep_their_keys() {
    let (directory, mut listing) = (TestDirectory::new(1), Listing::default());
    directory.write_file("monday.csv", build_weighted_csv(0));
    directory.write_file("tuesday.csv", build_weighted_csv(1));
    directory.write_file("test.csv", build_weighted_csv(2));
    directory.write_file("typed.parquet", build_typed_parquet());
    directory.write_file(
        "columns.toml",
        "label = 'label'\nweight = 'weight'\nnumeric = ['price']\ncategorical = ['shop', 'user']\n\
         ignore = ['note']\nallow_leak = ['shop']\n",
    );
    for (arguments, dataset) in [
        ("monday.csv --columns columns.toml --split random:80,10,10", "monday"),
        ("tuesday.csv --columns columns.toml --valid monday.csv --test test.csv", "tuesday"),
        ("typed.parquet --categorical price,user", "typed"),
    ] {
        directory.run_expecting_success(&format!("convert {arguments} --out {dataset}"));
        listing.add_directory("dataset", &directory.get_path(dataset));
    }

    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/datasets/tests/format-2");
    copy_directory(&Path::new(fixture).join("."), &directory.get_path("roles"));
    directory.run_expecting_success("convert roles/rows.csv --columns roles/columns.toml --out every-role");
    listing.add_directory("dataset", &directory.get_path("every-role"));

    for (model, options) in RUN_OPTIONS {
        directory.run_expecting_success(&format!(
            "train monday --out {model} --model {model} {TINY_MODEL} {options}"
        ));
        listing.add_directory("run", &directory.get_path(model));
        directory.run_expecting_success(&format!("export {model} --format safetensors --out {model}-export"));
        listing.add_directory("export", &directory.get_path(&format!("{model}-export")));
        let header =
            read_safetensors_header(&directory.get_path(&format!("{model}-export/model.safetensors")));
        for (name, tensor) in header.as_object().unwrap() {
            listing.add_name(&format!("export of {model}"), &format!("{name} {}", tensor["shape"]));
        }
    }

    // A warm start on new rows. Its 70 validations fill a history segment, which holds 64.
    let warm_start = "train tuesday --out next --init-from deepfm --epochs 70 --max-steps 0 --batch 500 \
                      --set train.patience=0 --set sparse.rate=0.001 --set dense.rate=0.001 \
                      --set train.warmup_steps=0 --shards 2";
    directory.run_expecting_success(warm_start);
    directory.rewind_run("next");
    directory.run_expecting_success(warm_start);
    listing.add_directory("run", &directory.get_path("next"));
    listing.add_json_keys("status --json", &directory.read_status("next"));

    let metrics = directory.run_expecting_success("evaluate next test.csv --json");
    listing.add_json_keys("evaluate --json", &serde_json::from_str(&metrics).unwrap());
    for file_name in ["predictions.csv", "predictions.parquet"] {
        directory.run_expecting_success(&format!("predict next test.csv --out {file_name}"));
        listing.add_file(file_name, &directory.get_path(file_name));
    }
    listing.assert_matches_file("stored_keys.txt");
}

#[test]
fn running_job_keeps_its_status_keys_and_metric_names() {
    let (directory, mut listing) = (TestDirectory::new(1), Listing::default());
    directory.write_file("log.csv", build_plain_csv(0, 200));
    let mut cluster = Cluster::new(&directory, "log.csv --out run --lanes 1", "", 2, 1);
    // Without its second shard, the job stays in its initial state.
    let roles = [(COORDINATOR, "coordinator"), (1, "shard"), (3, "worker")];
    for (index, _) in roles {
        cluster.start_process(index);
        assert!(cluster.wait_for_log_line("listening on ", "run"));
    }
    let coordinator = cluster.processes[COORDINATOR].proxy.address.to_string();
    crate::wait_until(|| {
        let output = directory.build_command(&format!("status {coordinator} --json")).output().unwrap();
        let status = serde_json::from_slice::<serde_json::Value>(&output.stdout);
        status.is_ok_and(|status| status["members"].as_array().unwrap().len() == 2)
    });
    listing.add_json_keys("status --json", &directory.read_status(&coordinator));
    let mut add_metric_names = |cluster: &Cluster, (index, role): (usize, &str)| {
        let response = send_http_get(cluster.processes[index].proxy.address, "/metrics", "");
        for declaration in response.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
            listing.add_name(&format!("{role} /metrics"), declaration);
        }
    };
    roles.into_iter().for_each(|role| add_metric_names(&cluster, role));
    // The coordinator lingers after the job, and then also reports the loss and the validation metrics.
    cluster.run_to_completion();
    add_metric_names(&cluster, roles[0]);
    listing.assert_matches_file("running_job.txt");
}

/// Most states are too short-lived to catch in a real job, and two precisions need a GPU, so this test writes
/// each variant to `status.json` and reads it back.
#[test]
fn every_state_journal_kind_and_precision_survives_a_round_trip() {
    let directory = TestDirectory::new(1);
    directory.write_file("log.csv", build_plain_csv(0, 200));
    directory.run_expecting_success("train log.csv --out run");
    directory.run_shell("rm run/summary.json");
    let mut status: serde_json::Value =
        serde_json::from_str(&directory.read_file("run/status.json")).unwrap();
    let journal = ["checkpoint", "recovery", "resume", "damage"]
        .map(|kind| serde_json::json!({"kind": kind, "time": 1.0, "step": 1, "text": ""}));
    status["journal"] = journal.to_vec().into();
    let states = [
        "waiting-for-shards",
        "waiting-for-workers",
        "loading",
        "training",
        "validating",
        "finishing",
        "finished",
        "interrupted",
        "failed",
    ];
    for (state, precision) in states.into_iter().zip(["fp32", "tf32", "bf16"].into_iter().cycle()) {
        status["state"] = state.into();
        status["plan"]["config"]["train"]["precision"] = precision.into();
        directory.write_file("run/status.json", status.to_string());
        assert_eq!(directory.read_status("run"), status);
    }
}

#[test]
fn commands_keep_their_flags_and_environment_variables() {
    let (directory, mut listing) = (TestDirectory::new(1), Listing::default());
    let overview = directory.run_expecting_success("--help");
    let command_lines = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    // An entry of a help page has a fixed indentation. The lines of its wrapped description have more.
    let commands = command_lines
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|command| !["", "help"].contains(command));
    for command in commands {
        let help = directory.run_expecting_success(&format!("{command} --help"));
        let mut flag = "";
        for line in help.lines() {
            if line.starts_with("      --") || line.starts_with("  -") {
                flag = line.split_whitespace().find(|word| word.starts_with("--")).unwrap();
                listing.add_name(command, flag);
            }
            for (offset, _) in line.match_indices("FERROFM_") {
                let is_delimiter = |character: char| !character.is_ascii_uppercase() && character != '_';
                let variable = line[offset..].split(is_delimiter).next().unwrap();
                listing.add_name(command, &format!("{flag} ${variable}"));
            }
        }
    }
    listing.assert_matches_file("flags.txt");
}
