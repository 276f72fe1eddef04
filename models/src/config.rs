//! The `[model]` section of a configuration.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

macro_rules! define_model_kinds {
    ($($variant:ident = $name:literal,)*) => {
        /// The name of an architecture.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum ModelKind {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl ModelKind {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

define_model_kinds! {
    Deepfm = "deepfm",
    Xdeepfm = "xdeepfm",
    Lr = "lr",
    Fm = "fm",
    Dnn = "dnn",
    WideDeep = "wide-deep",
    Pnn = "pnn",
    DcnV2 = "dcn-v2",
    Fnn = "fnn",
    Autoint = "autoint",
    Din = "din",
    Mmoe = "mmoe",
}

/// An integer key of `[model]` that one architecture declares for itself.
pub struct ModelOption {
    pub key: &'static str,
    pub default: usize,
    pub range: RangeInclusive<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelConfig {
    pub kind: ModelKind,
    /// The embedding dimension `D`.
    #[serde(rename = "width")]
    pub embedding_dim: usize,
    /// The number of units in each hidden layer.
    #[serde(rename = "mlp")]
    pub mlp_sizes: Vec<usize>,
    /// Dropout after the hidden layers: none, one rate for all, or one for each.
    #[serde(rename = "dropout")]
    pub dropout_rates: Vec<f64>,
    pub batch_norm: bool,
    /// The number of feature maps in each CIN layer.
    #[serde(rename = "cin")]
    pub cin_sizes: Vec<usize>,
    pub cin_activation: Activation,
    pub cin_split_half: bool,
    #[serde(rename = "cross_layers")]
    pub cross_layer_count: usize,
    pub head: Head,
    /// The blocks that the numeric values feed.
    #[serde(rename = "values_feed")]
    pub value_consumers: Vec<ValueConsumer>,
    pub first_order: FirstOrder,
    /// The values of [`ModelOption`]s, by key.
    #[serde(flatten)]
    pub options: BTreeMap<String, usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activation {
    None,
    Relu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Head {
    /// The blocks' logits are added.
    Sum,
    /// One linear layer reads every block's output.
    Concat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ValueConsumer {
    Linear,
    Mlp,
    /// Through linear, batch norm and ReLU, and added to the flattened embeddings.
    Projection,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FirstOrder {
    /// A weight in each table row.
    Table,
    /// A linear layer over the flattened embeddings.
    Embeddings,
}

impl Default for ModelConfig {
    fn default() -> Self {
        Self {
            kind: ModelKind::Deepfm,
            embedding_dim: 10,
            mlp_sizes: vec![128, 128],
            dropout_rates: Vec::new(),
            batch_norm: false,
            cin_sizes: vec![12, 12, 12],
            cin_activation: Activation::None,
            cin_split_half: false,
            cross_layer_count: 2,
            head: Head::Sum,
            value_consumers: vec![ValueConsumer::Linear, ValueConsumer::Mlp],
            first_order: FirstOrder::Table,
            options: BTreeMap::new(),
        }
    }
}

impl ModelConfig {
    /// The embedding dimension of the tables: 0 for a model that reads first-order weights only.
    pub fn get_table_dim(&self) -> usize {
        if self.kind == ModelKind::Lr { 0 } else { self.embedding_dim }
    }

    /// The value that is set for `option`, or else its default. Fails if it is out of range.
    pub fn get_option(&self, ModelOption { key, default, range }: &ModelOption) -> Result<usize> {
        let value = *self.options.get(*key).unwrap_or(default);
        ensure!(
            range.contains(&value),
            "model.{key} must be from {} to {}; it is {value}",
            range.start(),
            range.end()
        );
        Ok(value)
    }

    /// Checks the options that do not belong to one block.
    pub(crate) fn check_shared_options(&self) -> Result<()> {
        ensure!(
            (1..=1024).contains(&self.embedding_dim),
            "model.width must be from 1 to 1024; it is {}",
            self.embedding_dim
        );
        for rate in &self.dropout_rates {
            ensure!((0.0..1.0).contains(rate), "model.dropout must be at least 0 and below 1; it is {rate}");
        }
        let mut consumers = self.value_consumers.iter().enumerate();
        ensure!(
            consumers.all(|(index, consumer)| !self.value_consumers[..index].contains(consumer)),
            "model.values_feed names a block twice"
        );
        Ok(())
    }
}

pub(crate) fn check_layer_sizes(
    key: &str,
    sizes: &[usize],
    max_layer_count: usize,
    max_size: usize,
) -> Result<()> {
    ensure!(
        (1..=max_layer_count).contains(&sizes.len())
            && sizes.iter().all(|size| (1..=max_size).contains(size)),
        "{key} must list 1 to {max_layer_count} layers, each of size 1 to {max_size}; it is {sizes:?}"
    );
    Ok(())
}
