//! Choosing and describing a device.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use ferrofm_config::Precision;
use ferrofm_core::error::ErrorKind;

use crate::gpu::runtime::{self, Gpu};
#[cfg(target_arch = "x86_64")]
use crate::native::Isa;
use crate::torch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU if the host has one and it is faster for the work at hand, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
    /// The GPU engine with its kernels compiled for the CPU, for tests. It needs a C++ compiler.
    CudaEmulated,
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            "cuda-emulated" => Ok(Self::CudaEmulated),
            _ => (text.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda))
                .with_context(|| format!("expected auto, cpu, cuda, cuda:N or cuda-emulated, got {text:?}")),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Device(pub(crate) DeviceBackend);

#[derive(Clone, Copy, Debug)]
pub(crate) enum DeviceBackend {
    #[cfg(target_arch = "x86_64")]
    Native(Isa),
    Torch,
    Gpu(Gpu),
}

impl Device {
    /// `Auto` takes any GPU, so [`DeviceChoice::resolve_for_work`] comes first. It never falls back: a GPU that cannot
    /// be used is an error.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        let open_gpu = |gpu: Gpu| gpu.describe_platform().map(|_| Self(DeviceBackend::Gpu(gpu)));
        match choice {
            DeviceChoice::Cuda(index) => {
                open_gpu(Gpu::Cuda(index)).with_context(|| format!("cannot use cuda:{index}"))
            }
            DeviceChoice::CudaEmulated => open_gpu(Gpu::Emulated),
            DeviceChoice::Auto if runtime::is_gpu_expected() => open_gpu(Gpu::Cuda(0)).context(
                "this host has an NVIDIA driver, but CUDA fails (option `device` cpu runs without it)",
            ),
            DeviceChoice::Auto | DeviceChoice::Cpu => Ok(Self::list_cpus()[0]),
        }
    }

    /// Every engine and instruction set that can run a model on this host, for tests and benchmarks.
    pub fn list_available() -> Result<Vec<Self>> {
        let gpus = [Self::open(DeviceChoice::Auto)?, Self::open(DeviceChoice::CudaEmulated)?];
        Ok(gpus.into_iter().filter(Self::is_cuda).chain(Self::list_cpus()).collect())
    }

    /// The CPU backends, fastest first.
    fn list_cpus() -> Vec<Self> {
        let backends = std::iter::once(DeviceBackend::Torch);
        #[cfg(target_arch = "x86_64")]
        let backends = Isa::list_available().map(DeviceBackend::Native).chain(backends);
        backends.map(Self).collect()
    }

    pub(crate) fn get_gpu(&self) -> Option<Gpu> {
        if let DeviceBackend::Gpu(gpu) = self.0 { Some(gpu) } else { None }
    }

    /// Whether it runs the GPU engine, as the emulated device does too.
    pub fn is_cuda(&self) -> bool {
        self.get_gpu().is_some()
    }

    /// In bytes. A CPU has none of its own.
    pub fn query_free_memory(&self) -> Result<usize> {
        self.get_gpu().map_or(Ok(0), Gpu::query_free_memory)
    }

    /// The precision in which it computes when `requested` is asked for. A CPU without bfloat16 instructions uses fp32.
    pub fn resolve_precision(&self, requested: Precision) -> Result<Precision> {
        ensure!(
            requested != Precision::Tf32 || self.is_cuda(),
            ErrorKind::Usage.make_error(format!(
                "precision tf32 needs a CUDA device, and this is {self}: use option `precision` fp32 or bf16"
            ))
        );
        Ok(match self.0 {
            #[cfg(target_arch = "x86_64")]
            DeviceBackend::Native(isa) if isa.find_bf16().is_some() => requested,
            DeviceBackend::Gpu(_) => requested,
            _ => Precision::Fp32,
        })
    }

    /// Devices with equal strings give equal bits for one job. `precision` is from [`Self::resolve_precision`].
    pub fn describe_platform(&self, precision: Precision) -> String {
        match self.0 {
            // In fp32 the kernels add in one order for both instruction sets. They do not call libtorch.
            #[cfg(target_arch = "x86_64")]
            DeviceBackend::Native(_) => {
                let instructions =
                    if precision == Precision::Bf16 { "AVX-512 BF16" } else { "AVX2 or AVX-512" };
                format!("x86-64 with {instructions}, kernels {}", env!("CARGO_PKG_VERSION"))
            }
            DeviceBackend::Torch => torch::runtime::describe_platform(),
            DeviceBackend::Gpu(gpu) => gpu.describe_platform().unwrap_or_default(),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            DeviceBackend::Native(isa) => write!(formatter, "cpu ({})", isa.as_str()),
            DeviceBackend::Torch => write!(formatter, "cpu (libtorch)"),
            DeviceBackend::Gpu(Gpu::Cuda(index)) => {
                write!(formatter, "cuda:{index} ({})", runtime::get_gpu_name(index).unwrap_or_default())
            }
            DeviceBackend::Gpu(Gpu::Emulated) => write!(formatter, "cuda-emulated"),
        }
    }
}
