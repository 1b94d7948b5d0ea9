//! Chooses the kernels for a product.

use kernels_ir::Kernel;
use kernels_ir::layout::Layout;

use super::parts::{FEW_ROWS, Part, Parts};
use super::{Gpu, matmul, matvec, mma};
use crate::ops;

/// With fewer rows than this, `dp4a` keeps up with the memory.
const LEAST_MMA_ROWS: usize = 4;

impl Gpu {
    pub(super) fn has_mma_for(&self, layouts: impl IntoIterator<Item = Layout>) -> bool {
        self.tensor_cores && layouts.into_iter().all(Layout::is_coded)
    }
}

pub(super) fn product(gpu: &Gpu, op: &ops::Product) -> Vec<Kernel> {
    let all = Parts::new(op, 0);
    if op.groups.is_some() {
        return vec![matvec::product(gpu, &all)];
    }
    if op.rows.capacity <= FEW_ROWS {
        let with_mma = op.rows.capacity >= LEAST_MMA_ROWS && gpu.has_mma_for(op.matrices.iter().map(|m| m.layout));
        return vec![if with_mma { mma::few::product(gpu, &all) } else { matvec::product(gpu, &all) }];
    }
    let (coded, others): (Vec<Part>, _) = all.parts.into_iter().partition(|part| gpu.has_mma_for([part.matrix.layout]));
    let [coded, others] = [coded, others].map(|parts| (!parts.is_empty()).then_some(Parts { op, parts }));
    let plain =
        |parts| if matmul::fills(gpu, &parts) { matmul::product(gpu, &parts) } else { matvec::product(gpu, &parts) };
    coded.map(|parts| matmul::product(gpu, &parts)).into_iter().chain(others.map(plain)).collect()
}

pub(super) fn gated(gpu: &Gpu, op: &ops::Gated) -> Kernel {
    match (op.rows.capacity, gpu.has_mma_for([op.gate, op.up])) {
        (LEAST_MMA_ROWS..=FEW_ROWS, true) => mma::few::gated(gpu, op),
        (..=FEW_ROWS, _) => matvec::gated(gpu, op),
        _ => matmul::gated(gpu, op),
    }
}
