//! Copies a parent model's dense parameters to the same architecture over other features.
//!
//! An axis of a parameter that depends on the features has, in this order, some entries for each field, some for each
//! value, and some for each pair of fields. How many is measured by building the model with a feature or two more, so
//! that no block has to declare it.

use anyhow::{Result, ensure};
use ferrofm_core::{FeatureKind, InputSpec};

use crate::config::ModelConfig;
use crate::graph::Graph;
use crate::layout::Parameter;

/// The parameters whose last axis is a flattened `[units, fields]`, where the others' is `[fields, units]`.
const FIELD_MINOR_PARAMETERS: [&str; 1] = ["head.attention.weight"];

/// For each index in the new model, the index in the parent, or `None` if it is new.
type IndexMap = Vec<Option<usize>>;

/// Where the fields and the values of a model are in its parent.
struct FeatureMap {
    fields: IndexMap,
    values: IndexMap,
    parent_field_count: usize,
    parent_value_count: usize,
}

/// The number of an axis's entries for each field, each value and each pair of fields.
struct AxisStrides {
    field: usize,
    value: usize,
    pair: usize,
}

impl Graph {
    /// Returns the weights and Adam's two moments for this model, from the `parent_state` of `parent`.
    ///
    /// The weights that read a new feature are zero, so that it has no effect at first. Other new weights keep their
    /// `initial_weights`.
    pub fn transfer_dense_state(
        &self,
        config: &ModelConfig,
        parent: &Graph,
        parent_state: &[Vec<f32>; 3],
        initial_weights: Vec<f32>,
    ) -> Result<[Vec<f32>; 3]> {
        let features = FeatureMap::new(&self.input_spec, &parent.input_spec);
        let probes = [(1, 0), (2, 0), (0, 1)].map(|(field_count, value_count)| {
            Graph::new(config, &extend_spec(&self.input_spec, config, field_count, value_count))
        });
        let probes: Vec<_> = probes.into_iter().collect::<Result<_>>()?;
        let mut state = [initial_weights, vec![0.0; self.layout.dense_len], vec![0.0; self.layout.dense_len]];
        for parameter in &self.layout.parameters {
            let parent_name = self.find_parent_name(&parameter.name, parent, &features);
            let Some(source) = parent_name.and_then(|name| parent.layout.find_parameter(&name)) else {
                continue;
            };
            let map_axis = |axis: usize| {
                let strides = AxisStrides::measure_axis(parameter, axis, &probes, features.fields.len());
                let is_field_minor = FIELD_MINOR_PARAMETERS.contains(&parameter.name.as_str());
                features.map_axis(&strides, is_field_minor, parameter.shape[axis], *source.shape.get(axis)?)
            };
            let axis_maps: Option<Vec<_>> = (0..parameter.shape.len()).map(map_axis).collect();
            ensure!(
                axis_maps.is_some(),
                "parameter {} has the shape {:?} in the parent, which does not fit {:?}",
                parameter.name,
                source.shape,
                parameter.shape
            );
            copy_parameter(parameter, source, &axis_maps.unwrap_or_default(), parent_state, &mut state);
        }
        Ok(state)
    }

    /// A history's scorer is numbered by its position among the histories, which a new one can change.
    fn find_parent_name(&self, name: &str, parent: &Graph, features: &FeatureMap) -> Option<String> {
        let Some((number, rest)) = name.strip_prefix("history.").and_then(|rest| rest.split_once('.')) else {
            return Some(name.into());
        };
        let field_index =
            features.fields[self.history_scorers.get(number.parse::<usize>().ok()?)?.field_index]?;
        let number = parent.history_scorers.iter().position(|scorer| scorer.field_index == field_index)?;
        Some(format!("history.{number}.{rest}"))
    }
}

fn extend_spec(spec: &InputSpec, config: &ModelConfig, field_count: usize, value_count: usize) -> InputSpec {
    let mut spec = spec.clone();
    (0..field_count).for_each(|_| spec.add_id_feature("", 1, config.get_table_dim()));
    (0..value_count).for_each(|_| spec.add_feature("", FeatureKind::Number));
    spec
}

/// Matches names in any case. A name may repeat, as a vector's does for each element, and then they match in order.
fn match_names(names: &[&str], parent_names: &[&str]) -> IndexMap {
    let mut unmatched = std::collections::HashMap::<String, Vec<usize>>::new();
    for (index, name) in parent_names.iter().enumerate().rev() {
        unmatched.entry(name.to_lowercase()).or_default().push(index);
    }
    names.iter().map(|name| unmatched.get_mut(&name.to_lowercase())?.pop()).collect()
}

impl FeatureMap {
    fn new(spec: &InputSpec, parent: &InputSpec) -> Self {
        let [fields, parent_fields] = [spec, parent]
            .map(|spec| Vec::from_iter(spec.iter_fields().map(|(field, _)| field.name.as_str())));
        let [values, parent_values] = [spec, parent].map(|spec| {
            let names = spec
                .features
                .iter()
                .map(|feature| std::iter::repeat_n(feature.name.as_str(), feature.kind.count_values()));
            Vec::from_iter(names.flatten())
        });
        Self {
            fields: match_names(&fields, &parent_fields),
            values: match_names(&values, &parent_values),
            parent_field_count: parent_fields.len(),
            parent_value_count: parent_values.len(),
        }
    }

    /// Returns `None` if the parent's axis does not have the length that `strides` imply.
    fn map_axis(
        &self,
        strides: &AxisStrides,
        is_field_minor: bool,
        len: usize,
        parent_len: usize,
    ) -> Option<IndexMap> {
        let expand_map = |indices: &IndexMap, stride: usize, start: usize| {
            let expand_index =
                |index: Option<usize>| (0..stride).map(move |offset| Some(start + index? * stride + offset));
            Vec::from_iter(indices.iter().copied().flat_map(expand_index))
        };
        let field_count = self.parent_field_count;
        let mut map = match is_field_minor {
            true => Vec::from_iter(
                (0..strides.field).flat_map(|unit| expand_map(&self.fields, 1, unit * field_count)),
            ),
            false => expand_map(&self.fields, strides.field, 0),
        };
        let values_start = field_count * strides.field;
        map.extend(expand_map(&self.values, strides.value, values_start));
        let pairs_start = values_start + self.parent_value_count * strides.value;
        if strides.pair > 0 {
            map.extend(expand_map(&self.map_pairs(), strides.pair, pairs_start));
        }
        let rest_start = pairs_start + count_pairs(field_count) * strides.pair;
        map.extend((rest_start..parent_len).map(Some));
        (rest_start <= parent_len && map.len() == len).then_some(map)
    }

    /// Pairs are ordered by their first field, and then by their second.
    fn map_pairs(&self) -> IndexMap {
        let field_count = self.parent_field_count;
        let find_pair = |first: Option<usize>, second: Option<usize>| {
            let (low, high) = (first?.min(second?), first?.max(second?));
            Some(count_pairs(field_count) - count_pairs(field_count - low) + high - low - 1)
        };
        let list_pairs =
            |(index, &first)| self.fields[index + 1..].iter().map(move |&second| find_pair(first, second));
        self.fields.iter().enumerate().flat_map(list_pairs).collect()
    }
}

fn count_pairs(field_count: usize) -> usize {
    field_count * field_count.saturating_sub(1) / 2
}

impl AxisStrides {
    /// `probes` have one field, two fields and one value more than the model of `parameter`, which has `field_count`.
    fn measure_axis(parameter: &Parameter, axis: usize, probes: &[Graph], field_count: usize) -> Self {
        let [one_field, two_fields, value] = std::array::from_fn(|index| {
            let probed = probes[index].layout.find_parameter(&parameter.name).unwrap_or(parameter);
            probed.shape[axis] - parameter.shape[axis]
        });
        // One more field adds `field_count` pairs, and the next adds one more than that.
        let pair = two_fields - 2 * one_field;
        Self { field: one_field - pair * field_count, value, pair }
    }
}

fn copy_parameter(
    parameter: &Parameter,
    source: &Parameter,
    axis_maps: &[IndexMap],
    parent_state: &[Vec<f32>; 3],
    state: &mut [Vec<f32>; 3],
) {
    // The first axis is the layer's outputs, and the others are its inputs.
    let mut input_map: IndexMap = vec![Some(0)];
    for (axis_map, &source_len) in axis_maps.iter().zip(&source.shape).skip(1) {
        let append_axis =
            |outer: Option<usize>| axis_map.iter().map(move |&index| Some(outer? * source_len + index?));
        input_map = input_map.into_iter().flat_map(append_axis).collect();
    }
    // Adam's bias correction is long past, so a second moment of zero would make the first updates too large.
    let second_moments = &parent_state[2][source.range.clone()];
    let mean_second_moment =
        second_moments.iter().copied().map(f64::from).sum::<f64>() / second_moments.len() as f64;
    let source_row_len = source.range.len() / source.shape[0];
    let elements =
        axis_maps[0].iter().flat_map(|&output| input_map.iter().map(move |&input| (output, input)));
    for (index, (output, input)) in parameter.range.clone().zip(elements) {
        if let (Some(output), Some(input)) = (output, input) {
            let source_index = source.range.start + output * source_row_len + input;
            state
                .iter_mut()
                .zip(parent_state)
                .for_each(|(values, parent)| values[index] = parent[source_index]);
        } else {
            state[0][index] = if input.is_none() { 0.0 } else { state[0][index] };
            state[2][index] = mean_second_moment as f32;
        }
    }
}

#[test]
fn attention_head_keeps_the_weights_of_each_remaining_field() {
    let config = ModelConfig { kind: crate::ModelKind::Autoint, ..ModelConfig::default() };
    let [parent, graph] = [["a", "b", "c"], ["b", "c", "d"]].map(|names| {
        let mut spec = InputSpec::new("label");
        names.iter().for_each(|name| spec.add_id_feature(name, 4, config.get_table_dim()));
        Graph::new(&config, &spec).unwrap()
    });
    let parent_state =
        [(); 3].map(|()| Vec::from_iter((0..parent.layout.dense_len).map(|index| index as f32)));
    let initial_weights = vec![-1.0; graph.layout.dense_len];
    let [weights, ..] = graph.transfer_dense_state(&config, &parent, &parent_state, initial_weights).unwrap();
    let [source, target] = [&parent, &graph]
        .map(|graph| graph.layout.find_parameter("head.attention.weight").unwrap().range.clone());
    let expected = parent_state[0][source].chunks(3).flat_map(|unit| [unit[1], unit[2], 0.0]);
    assert_eq!(weights[target], Vec::from_iter(expected));
}
