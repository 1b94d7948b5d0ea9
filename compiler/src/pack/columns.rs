//! Packs the parts of tensors that are stored by column.

use kernels_ir::layout::{BAND_ROWS, Columns, Layout, Row, padded};
use models::Model;
use models::graph::Graph;

use super::{Selection, count};
use crate::CompileError;

impl Selection {
    pub fn listed_cols(&self) -> Vec<usize> {
        self.cols.iter().cloned().flatten().collect()
    }

    /// Its arrangement by column. The tensor is coded, and some column is selected.
    pub fn columns(&self, graph: &Graph) -> Columns {
        let Layout::Coded(coding) = graph.tensor(self.tensor).layout else { panic!("floats are not stored by column") };
        Columns::new(coding, count(&self.rows), &self.listed_cols())
    }
}

/// The arrangement of parts that are alike but for their tensors, one below another.
pub(crate) fn stacked(graph: &Graph, parts: &[Selection]) -> Columns {
    let first = parts[0].columns(graph);
    Columns { rows: (parts.len() - 1) * padded(first.rows) + first.rows, ..first }
}

pub(super) fn pack(model: &Model, parts: &[Selection], out: &mut [u8]) -> Result<(), CompileError> {
    let (matrix, cols) = (stacked(&model.graph, parts), parts[0].listed_cols());
    out.fill(0);
    out.as_chunks_mut().0.iter_mut().zip(matrix.index(&cols)).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
    let indices: Vec<usize> = parts[0].rows.iter().cloned().flatten().collect();
    let (shape, part_rows) = (model.graph.tensor(parts[0].tensor), padded(indices.len()));
    let zeros = Row::zeros(shape.layout, shape.cols);
    let mut rows = vec![zeros.clone(); BAND_ROWS];
    for first in (0..matrix.rows).step_by(BAND_ROWS) {
        for (row, place) in rows.iter_mut().zip(first..) {
            let Some((part, &index)) = parts.get(place / part_rows).zip(indices.get(place % part_rows)) else {
                row.clone_from(&zeros);
                continue;
            };
            model.read_row(part.tensor, index, row);
            if !row.is_finite() {
                return Err(CompileError::NotFinite(model.graph.tensor(part.tensor).name.clone()));
            }
        }
        matrix.pack_band(&cols, first, &rows, out);
    }
    Ok(())
}
