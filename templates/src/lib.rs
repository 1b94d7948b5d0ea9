//! PowerInfer's kernels, as plain functions of shapes and layouts.
//!
//! [`ops`] describes each operation and names its parameters. A [`Backend`] turns one into kernels.

mod attention;
mod cache;
pub mod codebook;
pub mod columns;
mod convolution;
pub mod cpu;
mod embed;
pub mod gpu;
pub mod index;
pub mod ops;
mod pick;
pub mod place;
mod reduce;
mod routing;
pub mod rowwise;
mod scale;
mod step;
pub mod streams;
pub mod taps;

use kernels_ir::Kernel;

/// Makes the kernels of an operation for one kind of device. They run in order, each after the last has finished.
pub trait Backend {
    fn embed(&self, op: &ops::Embed) -> Vec<Kernel>;
    fn pick(&self, op: &ops::Pick) -> Vec<Kernel>;
    fn rowwise(&self, op: &rowwise::Rowwise) -> Vec<Kernel>;
    fn join(&self, op: &rowwise::Join) -> Vec<Kernel>;
    fn product(&self, op: &ops::Product) -> Vec<Kernel>;
    fn gated(&self, op: &ops::Gated) -> Vec<Kernel>;
    fn attention(&self, op: &ops::Attention) -> Vec<Kernel>;
    fn convolution(&self, op: &ops::Convolution) -> Vec<Kernel>;
}
