//! One graph on the engine that its device needs.

use anyhow::Result;
use ferrofm_config::Precision;
use ferrofm_models::{Graph, compile_graph};

use crate::batch::{BatchSums, Gradients, Inputs, Targets};
use crate::device::{Device, DeviceBackend};
use crate::gpu::{GpuEngine, GpuWorkspace};
#[cfg(target_arch = "x86_64")]
use crate::native::{NativeEngine, NativeWorkspace};
use crate::torch::runtime::convert_error;
use crate::torch::{TorchEngine, TorchWorkspace};

#[derive(Default)]
pub struct EngineWorkspace {
    #[cfg(target_arch = "x86_64")]
    native: NativeWorkspace,
    torch: TorchWorkspace,
    gpu: GpuWorkspace,
}

pub enum Engine {
    #[cfg(target_arch = "x86_64")]
    Native(NativeEngine),
    Torch(TorchEngine),
    Gpu(Box<GpuEngine>),
}

impl Engine {
    pub fn new(graph: &Graph, device: Device, precision: Precision) -> Result<Self> {
        Ok(match device.0 {
            #[cfg(target_arch = "x86_64")]
            DeviceBackend::Native(isa) => {
                let bf16 = isa.find_bf16().filter(|_| precision == Precision::Bf16);
                Self::Native(NativeEngine::new(compile_graph(graph), graph.layout.dense_len, isa, bf16))
            }
            DeviceBackend::Torch => {
                Self::Torch(TorchEngine::new(compile_graph(graph)).map_err(convert_error)?)
            }
            DeviceBackend::Gpu(gpu) => Self::Gpu(Box::new(GpuEngine::new(graph, gpu, precision))),
        })
    }

    pub fn load_weights(&mut self, fill_weights: impl FnOnce(&mut [f32])) -> Result<()> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Native(engine) => engine.load_weights(fill_weights),
            Self::Torch(engine) => engine.load_weights(fill_weights).map_err(convert_error)?,
            Self::Gpu(engine) => engine.load_weights(fill_weights),
        }
        Ok(())
    }

    pub fn compute_gradients(
        &self,
        workspace: &mut EngineWorkspace,
        inputs: &Inputs,
        targets: &Targets,
        gradients: Gradients,
    ) -> Result<BatchSums> {
        let loss_sum = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Native(engine) => {
                engine.compute_gradients(&mut workspace.native, inputs, targets, gradients)
            }
            Self::Torch(engine) => engine
                .compute_gradients(&mut workspace.torch, inputs, targets, gradients)
                .map_err(convert_error)?,
            Self::Gpu(engine) => {
                return engine.compute_gradients(&mut workspace.gpu, inputs, targets, gradients);
            }
        };
        Ok(targets.complete_sums(loss_sum))
    }

    pub fn compute_logits(
        &self,
        workspace: &mut EngineWorkspace,
        inputs: &Inputs,
        logits: &mut [f32],
    ) -> Result<()> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Native(engine) => engine.compute_logits(inputs, logits),
            Self::Torch(engine) => {
                engine.compute_logits(&mut workspace.torch, inputs, logits).map_err(convert_error)?
            }
            Self::Gpu(engine) => engine.compute_logits(&mut workspace.gpu, inputs, logits)?,
        }
        Ok(())
    }
}
