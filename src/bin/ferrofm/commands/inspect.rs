//! `ferrofm inspect`.

use std::io::{self, Write};

use anyhow::Result;
use bytesize::ByteSize;
use ferrofm::{Dataset, Location, describe_splits};
use ferrofm_config::FeatureConfig;
use ferrofm_datasets::{DatasetSplit, Features};

/// Describe a dataset: its rows, its columns, and the memory that its embedding tables would need.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ferrofm inspect criteo --min-count 10 --width 16")]
pub struct InspectArgs {
    /// A directory that `ferrofm convert` wrote.
    dataset: Location,

    /// Size the tables for values seen at least this often.
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    min_count: u64,

    /// Size the tables for at most this many values per field; 0 is no limit.
    #[arg(long, default_value_t = 0, value_name = "N")]
    max_ids: u32,

    /// Size the tables for this embedding dimension.
    #[arg(long = "width", default_value_t = 10, value_name = "D", value_parser = clap::value_parser!(u64).range(1..=1024))]
    embedding_dim: u64,
}

pub fn run_command(InspectArgs { dataset, min_count, max_ids, embedding_dim }: InspectArgs) -> Result<()> {
    let dataset = Dataset::open(&dataset)?;
    let features = Features::fit_to_dataset(
        &dataset,
        &FeatureConfig { min_count, max_ids, ..FeatureConfig::default() },
    )?;
    let (schema, mut stdout) = (dataset.get_schema(), io::stdout().lock());

    let labels = Vec::from_iter(schema.iter_labels().cloned());
    writeln!(stdout, "fingerprint {}\nlabel       {}", dataset.get_fingerprint(), labels.join(", "))?;
    for (role, name) in [("weight", &schema.weight), ("group", &schema.group)] {
        name.iter().try_for_each(|name| writeln!(stdout, "{role:11} {name}"))?;
    }
    writeln!(stdout, "\n{}", describe_splits(&dataset).join("\n"))?;

    let names =
        schema.numeric.iter().chain(&schema.categorical).chain(schema.iter_list_names()).chain(&labels);
    let name_width = names.map(|name| name.chars().count()).fold("categorical".len(), usize::max);
    let mut print_row = |prefix: &str, name: &str, [missing, first, second, third]: [&str; 4]| {
        writeln!(stdout, "{prefix}{name:name_width$} {missing:>8} {first:>12} {second:>12} {third:>12}")
    };
    let format_percent =
        |count: u64, total_count: u64| format!("{:.2}%", 100.0 * (count as f64 / total_count.max(1) as f64));
    let train_count = dataset.get_row_count(DatasetSplit::Train);
    if labels.len() > 1 {
        print_row("\n", "label", ["missing", "train rate", "valid rate", "test rate"])?;
        let rates = DatasetSplit::ALL.map(|split| dataset.get_positive_rates(split));
        for (index, row_count) in dataset.get_labelled_row_counts(DatasetSplit::Train).into_iter().enumerate()
        {
            let [train, valid, test] = rates.each_ref().map(|rates| format!("{:.2}%", 100.0 * rates[index]));
            print_row(
                "",
                &labels[index],
                [&format_percent(train_count - row_count, train_count), &train, &valid, &test],
            )?;
        }
    }
    if !schema.get_scalar_names().is_empty() {
        print_row("\n", "numeric", ["missing", "min", "mean", "max"])?;
    }
    for (name, statistics) in schema.get_scalar_names().iter().zip(dataset.get_number_statistics()) {
        let [min, mean, max] =
            [statistics.min.into(), statistics.mean, statistics.max.into()].map(format_number);
        print_row("", name, [&format_percent(statistics.missing_count, train_count), &min, &mean, &max])?;
    }
    if !schema.vectors.is_empty() {
        print_row("\n", "vector", ["missing", "length", "min", "max"])?;
    }
    for (vector, indices) in schema.iter_vectors() {
        let elements = &dataset.get_number_statistics()[indices];
        let min = elements.iter().map(|element| element.min).fold(f32::MAX, f32::min);
        let max = elements.iter().map(|element| element.max).fold(f32::MIN, f32::max);
        let [len, min, max] = [vector.len as f64, min.into(), max.into()].map(format_number);
        print_row(
            "",
            &vector.name,
            [&format_percent(elements[0].missing_count, train_count), &len, &min, &max],
        )?;
    }
    if !schema.categorical.is_empty() {
        print_row("\n", "categorical", ["missing", "distinct", "table rows", "valid unseen"])?;
    }
    for (field, statistics) in features.fields().iter().zip(dataset.get_category_statistics()) {
        let count_cells = |split| dataset.count_cells(field.column_index, split);
        let missing = format_percent(statistics.missing_count, count_cells(DatasetSplit::Train));
        let unseen_count = statistics.unseen_counts[DatasetSplit::Valid as usize];
        let unseen = format_percent(unseen_count, count_cells(DatasetSplit::Valid));
        print_row(
            "",
            &field.name,
            [&missing, &statistics.distinct_count.to_string(), &field.row_count.to_string(), &unseen],
        )?;
    }
    if !dataset.get_list_statistics().is_empty() {
        print_row("\n", "list", ["empty", "mean length", "max length", "table"])?;
    }
    let table_names = schema.lists.iter().chain(schema.histories.iter().map(|history| &history.item));
    for ((name, table_name), statistics) in
        schema.iter_list_names().zip(table_names).zip(dataset.get_list_statistics())
    {
        let mean_len = statistics.entry_counts[DatasetSplit::Train as usize] as f64 / train_count as f64;
        let [mean_len, max_len] = [mean_len, statistics.max_len as f64].map(format_number);
        print_row(
            "",
            name,
            [&format_percent(statistics.empty_count, train_count), &mean_len, &max_len, table_name],
        )?;
    }

    // A row is a first-order weight and the embedding. Training adds an accumulator and the row's version.
    let row_count = features.build_input_spec(embedding_dim as usize).count_table_rows();
    let [weight_size, training_size] =
        [1, 3].map(|extra_count| ByteSize(row_count * 4 * (embedding_dim + extra_count)));
    writeln!(
        stdout,
        "\nAt min count {min_count} and embedding dimension {embedding_dim}, the tables have {row_count} rows: {weight_size} of \
         weights, and {training_size} of memory with row-wise Adagrad's state."
    )?;
    Ok(())
}

fn format_number(number: f64) -> String {
    match number.abs() {
        1e9.. => format!("{number:.3e}"),
        _ if number.fract() == 0.0 => format!("{number}"),
        _ => format!("{number:.3}"),
    }
}
