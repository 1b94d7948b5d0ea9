//! Reads a model's weights back out of an artifact.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use artifact::{Artifact, ArtifactError};
use kernels_ir::layout::{Columns, FloatType, Layout, Row, TILE_ROWS, padded, unpack_row};
use models::graph::{Graph, TensorId};
use models::{ModelError, Weights};

use super::{Catalog, Item, Runs, count, joined, stacked};

pub(crate) struct Unpacker {
    artifact: Arc<Artifact>,
    section_names: Vec<String>,
    /// For each tensor, the pieces that hold each run of its rows.
    tensors: Vec<Vec<(Range<usize>, Vec<Piece>)>>,
}

/// Where some columns of a run of rows lie.
#[derive(Clone)]
struct Piece {
    section: usize,
    offset: usize,
    /// The item's row at which the run starts.
    first_row: usize,
    cols: Runs,
    form: Form,
}

#[derive(Clone)]
enum Form {
    Floats,
    /// With these blocks.
    Tiles(Vec<usize>),
    /// With these columns, which the pieces of an item's many runs share.
    Columns(Columns, Arc<[usize]>),
}

impl Unpacker {
    /// Checks that the catalog covers every weight of the graph. Tensors that were stored as f32 get that layout.
    pub fn new(artifact: Arc<Artifact>, graph: &mut Graph, catalog: Catalog) -> Result<Self, ArtifactError> {
        let incomplete = || artifact.damaged("its catalog does not match its weights");
        let mut pieces: Vec<Vec<(Range<usize>, Piece)>> = vec![vec![]; graph.tensors.len()];
        for (section, listed) in catalog.sections.iter().enumerate() {
            let (len_bytes, mut offset) = (artifact.section(&listed.name)?.len(), 0);
            for item in &listed.items {
                for (index, part) in item.selections().iter().enumerate() {
                    let tensor = graph.tensors.get_mut(part.tensor.0 as usize).ok_or_else(incomplete)?;
                    let is_tiles = matches!(item, Item::Tiles(_));
                    let (unit, cols) = (if is_tiles { tensor.layout.block_cols() } else { 1 }, tensor.cols);
                    let inside = |runs: &Runs, end: usize| {
                        runs.iter().all(|run| run.start < run.end && run.end <= end)
                            && runs.is_sorted_by(|a, b| a.end <= b.start)
                    };
                    let whole = |run: &Range<usize>| {
                        run.start.is_multiple_of(unit) && (run.end.is_multiple_of(unit) || run.end == cols)
                    };
                    if !inside(&part.rows, tensor.rows) || !inside(&part.cols, cols) || !part.cols.iter().all(whole) {
                        return Err(incomplete());
                    }
                    let form = match item {
                        Item::Tiles(_) => Form::Tiles(part.blocks(graph)),
                        Item::Columns(_) | Item::Stacked(_) => {
                            let (first, layout) = (&item.selections()[0], tensor.layout);
                            let alike = (graph.tensor(first.tensor).layout, &first.rows, &first.cols)
                                == (layout, &part.rows, &part.cols);
                            if !layout.has_columns() || part.cols.is_empty() || !alike {
                                return Err(incomplete());
                            }
                            Form::Columns(stacked(graph, item.selections()), part.listed_cols().into())
                        }
                        _ => {
                            tensor.layout = Layout::Float(FloatType::F32);
                            Form::Floats
                        }
                    };
                    let first_row = index * padded(count(&part.rows));
                    let mut piece = Piece { section, offset, first_row, cols: part.cols.clone(), form };
                    for run in &part.rows {
                        pieces[part.tensor.0 as usize].push((run.clone(), piece.clone()));
                        piece.first_row += run.len();
                    }
                }
                offset += item.len_bytes(graph) as usize;
            }
            if offset != len_bytes {
                return Err(incomplete());
            }
        }
        let tensors =
            pieces.into_iter().zip(&graph.tensors).map(|(pieces, tensor)| by_rows(pieces, tensor.rows, tensor.cols));
        let tensors = tensors.collect::<Option<_>>().ok_or_else(incomplete)?;
        Ok(Self {
            artifact,
            section_names: catalog.sections.into_iter().map(|section| section.name).collect(),
            tensors,
        })
    }
}

/// Groups a tensor's pieces by their rows, if they cover it. Several devices may hold a copy of a piece.
fn by_rows(pieces: Vec<(Range<usize>, Piece)>, rows: usize, cols: usize) -> Option<Vec<(Range<usize>, Vec<Piece>)>> {
    let mut groups: BTreeMap<(usize, usize), Vec<Piece>> = BTreeMap::new();
    for (run, piece) in pieces {
        let group = groups.entry((run.start, run.end)).or_default();
        if group.iter().all(|other| other.cols != piece.cols) {
            group.push(piece);
        }
    }
    let (mut covering, mut end) = (vec![], 0);
    for ((first, last), group) in groups.into_iter().filter(|(_, group)| !group.is_empty()) {
        let has_all_cols = joined(group.iter().flat_map(|piece| piece.cols.clone())).contains(&(0..cols));
        if has_all_cols && first <= end && end < last {
            covering.push((first..last, group));
            end = last;
        }
    }
    (end == rows).then_some(covering)
}

impl Weights for Unpacker {
    fn check_unchanged(&self) -> Result<(), ModelError> {
        self.artifact.is_unchanged().then_some(()).ok_or_else(|| ModelError::Changed(self.artifact.path().to_owned()))
    }

    fn read_row(&self, tensor: TensorId, row: usize, out: &mut Row) {
        let runs = &self.tensors[tensor.0 as usize];
        let (run, pieces) = &runs[runs.partition_point(|(run, _)| run.end <= row)];
        for piece in pieces {
            let section = self.artifact.section_again(&self.section_names[piece.section]).expect("`new` found it");
            let (bytes, row) = (&section[piece.offset..], piece.first_row + row - run.start);
            match &piece.form {
                Form::Tiles(blocks) => {
                    let tile_bytes = out.layout.tile_bytes(count(&piece.cols));
                    unpack_row(&bytes[row / TILE_ROWS * tile_bytes..][..tile_bytes], row % TILE_ROWS, blocks, out);
                }
                Form::Columns(matrix, cols) => matrix.unpack_row(cols, bytes, row, out),
                Form::Floats => {
                    let mut floats = &bytes[4 * row * count(&piece.cols)..];
                    for cols in &piece.cols {
                        out.codes[4 * cols.start..4 * cols.end].copy_from_slice(&floats[..4 * cols.len()]);
                        floats = &floats[4 * cols.len()..];
                    }
                }
            }
        }
    }
}
