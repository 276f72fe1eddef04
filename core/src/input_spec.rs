//! What a model reads. The dataset, the model, the shards and the checkpoints all take their shapes from here.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputSpec {
    pub tables: Vec<TableSpec>,
    pub features: Vec<FeatureSpec>,
    /// The names of the label columns. The first is the main label, which selects the best model.
    pub labels: Vec<String>,
    /// The column of sample weights.
    pub weight: Option<String>,
    /// The column whose rows are ranked against each other, such as the user.
    pub group: Option<String>,
}

/// An embedding table. Any number of features may share one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableSpec {
    pub name: String,
    /// The size of the vocabulary, including the rows for missing and out-of-vocabulary values.
    pub row_count: u32,
    /// 0 for a table that holds first-order weights only.
    pub embedding_dim: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FeatureSpec {
    pub name: String,
    pub kind: FeatureKind,
}

/// A feature that looks up a table is a *field*. The others supply numeric *values*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FeatureKind {
    /// One id per example.
    Id {
        table_index: usize,
    },
    /// Any number of ids per example. The field is the mean of their rows, or zero for an empty list.
    IdList {
        table_index: usize,
    },
    /// A list in time order, newest last, that shares the table of a single-id feature: its *candidate*.
    /// `candidate_index` is the index of that feature in [`InputSpec::features`].
    History {
        table_index: usize,
        candidate_index: usize,
    },
    Number,
    Vector {
        len: usize,
    },
}

impl TableSpec {
    /// The number of parameters in a row: the first-order weight, then the embedding.
    pub fn get_row_width(&self) -> usize {
        1 + self.embedding_dim
    }
}

impl FeatureKind {
    pub fn get_table_index(self) -> Option<usize> {
        match self {
            Self::Id { table_index } | Self::IdList { table_index } | Self::History { table_index, .. } => {
                Some(table_index)
            }
            Self::Number | Self::Vector { .. } => None,
        }
    }

    /// Whether an example has any number of ids.
    pub fn is_list(self) -> bool {
        matches!(self, Self::IdList { .. } | Self::History { .. })
    }

    pub fn count_values(self) -> usize {
        match self {
            Self::Id { .. } | Self::IdList { .. } | Self::History { .. } => 0,
            Self::Number => 1,
            Self::Vector { len } => len,
        }
    }
}

impl InputSpec {
    /// A specification with one label, and no tables or features yet.
    pub fn new(label: &str) -> Self {
        Self {
            tables: Vec::new(),
            features: Vec::new(),
            labels: vec![label.into()],
            weight: None,
            group: None,
        }
    }

    /// One label, a single-id field with a table of its own for each of `row_counts`, and `value_count` numbers.
    pub fn from_shape(row_counts: &[u32], embedding_dim: usize, value_count: usize) -> Self {
        let mut spec = Self::new("label");
        for (index, &row_count) in row_counts.iter().enumerate() {
            spec.add_id_feature(&format!("field_{index}"), row_count, embedding_dim);
        }
        (0..value_count).for_each(|index| spec.add_feature(&format!("value_{index}"), FeatureKind::Number));
        spec
    }

    /// Returns the new table's index.
    pub fn add_table(&mut self, name: &str, row_count: u32, embedding_dim: usize) -> usize {
        self.tables.push(TableSpec { name: name.into(), row_count, embedding_dim });
        self.tables.len() - 1
    }

    pub fn add_feature(&mut self, name: &str, kind: FeatureKind) {
        self.features.push(FeatureSpec { name: name.into(), kind });
    }

    /// Adds a single-id feature, and a table of the same name for it.
    pub fn add_id_feature(&mut self, name: &str, row_count: u32, embedding_dim: usize) {
        let table_index = self.add_table(name, row_count, embedding_dim);
        self.add_feature(name, FeatureKind::Id { table_index });
    }

    /// Adds a history of the single-id feature at `candidate_index`.
    pub fn add_history_feature(&mut self, name: &str, candidate_index: usize) {
        let FeatureKind::Id { table_index } = self.features[candidate_index].kind else {
            panic!("the candidate of the history `{name}` is not a single-id feature");
        };
        self.add_feature(name, FeatureKind::History { table_index, candidate_index });
    }

    /// The features that look up a table, each with the index of that table.
    pub fn iter_fields(&self) -> impl Iterator<Item = (&FeatureSpec, usize)> {
        self.features.iter().filter_map(|feature| Some((feature, feature.kind.get_table_index()?)))
    }

    pub fn count_fields(&self) -> usize {
        self.iter_fields().count()
    }

    /// The name of each label's probability in a prediction.
    pub fn list_output_names(&self) -> Vec<String> {
        match &self.labels[..] {
            [_] => vec!["probability".into()],
            labels => labels.iter().map(|label| format!("probability_{label}")).collect(),
        }
    }

    pub fn has_lists(&self) -> bool {
        self.features.iter().any(|feature| feature.kind.is_list())
    }

    /// The number of floats that the numbers and vectors of one example take.
    pub fn count_values(&self) -> usize {
        self.features.iter().map(|feature| feature.kind.count_values()).sum()
    }

    /// The number of rows in all tables together.
    pub fn count_table_rows(&self) -> u64 {
        self.tables.iter().map(|table| u64::from(table.row_count)).sum()
    }
}
