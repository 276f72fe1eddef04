//! Warns of labels and columns of a new dataset that are unfit for training.

use anyhow::Result;

use crate::dataset::Dataset;
use crate::format::schema::DatasetSplit;
use crate::format::statistics::{MAX_RARE_COUNT, MIN_USELESS_PERCENTAGE};
use crate::input::names;

/// With fewer rows or cells, the findings would arise by chance.
const MIN_COUNT: u64 = 100;

pub(super) fn warn_of_constant_labels(dataset: &Dataset) {
    let schema = dataset.get_schema();
    for (name, [train, valid, _]) in schema.iter_labels().zip(dataset.get_label_statistics()) {
        let suffix =
            if schema.other_labels.is_empty() { String::new() } else { format!(" in column {name}") };
        for (split_name, split, min_row_count) in [("training", train, 0), ("validation", valid, MIN_COUNT)] {
            if split.row_count >= min_row_count && [0, split.row_count].contains(&split.positive_count) {
                tracing::warn!("every {split_name} row has the same label{suffix}");
            }
        }
    }
}

pub(super) fn warn_of_unfit_vocabularies(dataset: &Dataset) -> Result<()> {
    let (schema, histograms) = (dataset.get_schema(), dataset.read_count_histograms()?);
    let rare_columns =
        schema.categorical.iter().zip(histograms).filter(|(_, histogram)| histogram.is_mostly_rare());
    let rare_names = Vec::from_iter(rare_columns.map(|(name, _)| name.clone()));
    if !rare_names.is_empty() {
        tracing::warn!(
            "column {}: {MIN_USELESS_PERCENTAGE}% or more of the values occur at most {MAX_RARE_COUNT} times, so a \
             model learns almost nothing from them. If they are lists, times or numbers, give option `list`, \
             option `time`, option `numeric` or option `vector`; otherwise give {}",
            names::format_names(&rare_names),
            names::format_option("ignore", &rare_names)
        );
    }
    for (index, (name, statistics)) in
        schema.categorical.iter().zip(dataset.get_category_statistics()).enumerate()
    {
        let [train_count, valid_count, _] = DatasetSplit::ALL.map(|split| dataset.count_cells(index, split));
        if valid_count >= MIN_COUNT
            && 2 * statistics.unseen_counts[DatasetSplit::Valid as usize] > valid_count
            && 100 * u64::from(statistics.distinct_count) < train_count
        {
            tracing::warn!(
                "column {name}: most validation rows have a value that training lacks. If the rows are grouped by \
                 it, and it is not a time, give option `split` random:90,10"
            );
        }
    }
    Ok(())
}
