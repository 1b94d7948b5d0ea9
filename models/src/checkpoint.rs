//! A model as it lies in its files, whatever their format: settings, and tensors in mapped memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use kernels_ir::layout::Row;
use system::MappedFile;

use crate::hadamard::Hadamard;
use crate::{Metadata, ModelError, Quant, WeightType};

/// The vector that divides each rotary frequency. This is how Llama 3's scaling is stored.
pub const DIVISORS: &str = "rope_freqs.weight";

/// Keys and tensor names are GGUF's.
pub struct Checkpoint {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, StoredTensor>,
    pub hadamard: Option<Hadamard>,
    /// Whether a folded output matrix of DeltaNet has the value heads of each key head together.
    pub groups_folded_heads: bool,
    /// Whether query and key rows are ordered as `transformers` has them, which the GGUF converter changes for `llama`.
    pub original_row_order: bool,
}

/// What a model's files are read for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Model,
    /// The block in them that drafts. The checkpoint has no tensors if there is none.
    Block,
    /// All that they hold, to draft for another model.
    Drafter,
}

/// A matrix in mapped files. Dimensions past the first all count as rows.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    /// Equal runs of rows. A tensor that a file lists has one, and a view may have many.
    runs: Arc<[Run]>,
    /// Which of its equal runs of columns a row is read from, in turn. Empty if it is read as it lies.
    column_order: Vec<usize>,
    row_bytes: usize,
    /// Bytes from one row of a run to the next.
    row_stride: usize,
    spread: Spread,
    stored_type: &'static WeightType,
    /// The type that rows are read in.
    pub weight_type: &'static WeightType,
    pub rows: usize,
    pub cols: usize,
    /// Whether the rows that are read have been through the checkpoint's transform.
    pub folded: bool,
    /// That transform, where the file's rows lack it.
    folding: Option<Arc<Hadamard>>,
}

/// How a row lies in its file.
#[derive(Clone, Debug)]
enum Spread {
    Whole,
    /// As floats that are this many bytes apart.
    Strided(usize),
    /// As MXFP4's nibbles alone, in their order. All the rows' start at `start`, and their exponents lie elsewhere.
    Nibbles {
        start: usize,
        exponents: Run,
    },
}

#[derive(Clone, Debug)]
struct Run {
    bytes: Bytes,
    offset: usize,
    /// The rows' [`Row::factor`].
    factor: f32,
}

#[derive(Clone, Debug)]
pub(crate) enum Bytes {
    Mapped(Arc<MappedFile>),
    Computed(Arc<[u8]>),
    /// A file of which only the header is at hand.
    Absent {
        len_bytes: usize,
    },
}

impl Bytes {
    fn len(&self) -> usize {
        match self {
            Self::Mapped(file) => file.len(),
            Self::Computed(bytes) => bytes.len(),
            Self::Absent { len_bytes } => *len_bytes,
        }
    }

    fn starting_at(&self, offset: usize) -> &[u8] {
        match self {
            Self::Mapped(file) => &file[offset..],
            Self::Computed(bytes) => &bytes[offset..],
            Self::Absent { .. } => unreachable!("an outline hands out no tensors"),
        }
    }
}

impl StoredTensor {
    /// Checks that the tensor lies within the file. `dimensions` starts with the width of a row.
    pub(crate) fn new(
        (path, file): (&Path, &Bytes),
        name: &str,
        weight_type: &'static WeightType,
        dimensions: &[usize],
        offset: usize,
    ) -> Result<Self, ModelError> {
        let impossible = || {
            let kind = weight_type.name;
            ModelError::corrupt(path, format!("tensor {name:?} of type {kind} cannot have the shape {dimensions:?}"))
        };
        let (&cols, outer) = dimensions.split_first().unwrap_or((&1, &[]));
        let rows = outer.iter().try_fold(1usize, |rows, &n| rows.checked_mul(n)).ok_or_else(impossible)?;
        let row_bytes = weight_type.row_bytes(cols).ok_or_else(impossible)?;
        let size = rows.checked_mul(row_bytes).filter(|&size| size > 0).ok_or_else(impossible)?;
        let needed_bytes = offset.saturating_add(size);
        if needed_bytes > file.len() {
            return Err(ModelError::Truncated { path: path.into(), len_bytes: file.len(), needed_bytes });
        }
        Ok(Self::listed(file.clone(), offset, weight_type, [rows, cols, row_bytes]))
    }

    fn listed(
        bytes: Bytes,
        offset: usize,
        weight_type: &'static WeightType,
        [rows, cols, row_bytes]: [usize; 3],
    ) -> Self {
        let (runs, stored_type) = ([Run { bytes, offset, factor: 1.0 }].into(), weight_type);
        Self {
            runs,
            column_order: Vec::new(),
            row_bytes,
            row_stride: row_bytes,
            spread: Spread::Whole,
            stored_type,
            weight_type,
            rows,
            cols,
            folded: false,
            folding: None,
        }
    }

    /// Rows of F32. Any values past the last whole row are left out.
    pub(crate) fn matrix(values: impl Iterator<Item = f32>, cols: usize) -> Self {
        let bytes: Arc<[u8]> = values.flat_map(f32::to_le_bytes).collect();
        let shape = [bytes.len() / (4 * cols), cols, 4 * cols];
        Self::listed(Bytes::Computed(bytes), 0, Quant::F32.weight_type(), shape)
    }

    /// MXFP4 as safetensors keep it. Both parts lie within their files, with 16 bytes of nibbles for each exponent.
    pub(crate) fn mxfp4(nibbles: (Bytes, usize), exponents: (Bytes, usize), rows: usize, blocks: usize) -> Self {
        let kind = WeightType::named("MXFP4").expect("it is in the list");
        let exponents = Run { bytes: exponents.0, offset: exponents.1, factor: 1.0 };
        let spread = Spread::Nibbles { start: nibbles.1, exponents };
        Self { spread, ..Self::listed(nibbles.0, nibbles.1, kind, [rows, 32 * blocks, 16 * blocks]) }
    }

    pub(crate) fn has_floats(&self) -> bool {
        !self.stored_type.layout.is_coded()
    }

    /// A view of these rows.
    pub(crate) fn with_rows(&self, rows: impl Iterator<Item = usize>) -> Self {
        Self::gathered(rows.map(|row| (self, row)), 1)
    }

    /// A view of a tensor of floats that a file lists, in rows of this width.
    pub(crate) fn reshaped(&self, cols: usize) -> Option<Self> {
        let (count, Run { bytes, offset, .. }) = (self.rows * self.cols, &self.runs[0]);
        let shape = [count.checked_div(cols)?, cols, cols * self.stored_type.block_bytes];
        (self.has_floats() && count.is_multiple_of(cols))
            .then(|| Self::listed(bytes.clone(), *offset, self.stored_type, shape))
    }

    /// Views of the even rows and of the odd ones, if they are as many.
    pub(crate) fn alternate_rows(&self) -> Option<[Self; 2]> {
        let half = |first: usize| {
            let runs = self.runs.iter().map(|run| Run { offset: run.offset + first * self.row_stride, ..run.clone() });
            Self { runs: runs.collect(), rows: self.rows / 2, row_stride: 2 * self.row_stride, ..self.clone() }
        };
        self.run_rows().is_multiple_of(2).then(|| [0, 1].map(half))
    }

    /// Views of the left half of each row and of the right, if those are whole blocks.
    pub(crate) fn halves(&self) -> Option<[Self; 2]> {
        let (cols, is_plain) = (self.cols / 2, matches!(self.spread, Spread::Whole) && self.column_order.is_empty());
        let row_bytes = self.stored_type.row_bytes(cols).filter(|_| is_plain && cols > 0 && 2 * cols == self.cols)?;
        Some([0, row_bytes].map(|start| {
            let runs = self.runs.iter().map(|run| Run { offset: run.offset + start, ..run.clone() });
            Self { runs: runs.collect(), cols, row_bytes, ..self.clone() }
        }))
    }

    /// A view in which each of so many matrices of floats has its rows as columns. A tensor that is not such matrices
    /// stays as it is.
    pub(crate) fn transposed(self, count: usize) -> Self {
        let cols = self.rows / count;
        if !self.has_floats() || cols * count != self.rows || !self.run_rows().is_multiple_of(cols) {
            return self;
        }
        let float_bytes = self.stored_type.block_bytes;
        let matrices = Self::gathered((0..count).map(|index| (&self, index * cols)), cols);
        let (rows, spread) = (count * self.cols, Spread::Strided(self.row_stride));
        Self { rows, cols, row_bytes: cols * float_bytes, row_stride: float_bytes, spread, ..matrices }
    }

    /// A view of `run_rows` rows from each start. The tensors are of one width and type.
    pub(crate) fn gathered<'a>(starts: impl Iterator<Item = (&'a Self, usize)>, run_rows: usize) -> Self {
        let mut starts = starts.peekable();
        let first = starts.peek().expect("a view has rows").0;
        let run = |(tensor, row): (&Self, usize)| {
            assert!(row % tensor.run_rows() + run_rows <= tensor.run_rows(), "a run's rows are adjacent");
            let (run, offset) = tensor.locate(row);
            Run { offset, ..run.clone() }
        };
        let runs: Arc<[_]> = starts.map(run).collect();
        Self { rows: runs.len() * run_rows, runs, ..first.clone() }
    }

    /// A view of a tensor of floats, whose rows are cut in equal runs and read in this order.
    pub(crate) fn with_column_order(self, column_order: Vec<usize>) -> Self {
        assert!(self.has_floats() && self.cols.is_multiple_of(column_order.len()));
        Self { column_order, ..self }
    }

    /// Gives each of so many equal runs of a listed tensor's rows its factor.
    pub(crate) fn set_factors(&mut self, factors: &[f32]) {
        let run = |(index, &factor): (usize, &f32)| {
            let (run, offset) = self.locate(index * (self.rows / factors.len()));
            Run { bytes: run.bytes.clone(), offset, factor }
        };
        self.runs = factors.iter().enumerate().map(run).collect();
    }

    /// Has its rows transformed as they are read, which makes them F32.
    pub(crate) fn fold(&mut self, hadamard: &Arc<Hadamard>) {
        (self.weight_type, self.folded, self.folding) = (Quant::F32.weight_type(), true, Some(hadamard.clone()));
    }

    /// Where a tensor that a file lists lies in that file.
    pub(crate) fn extent(&self) -> Range<usize> {
        let start = self.runs[0].offset;
        start..start + self.rows * self.row_bytes
    }

    /// The files that its rows lie in.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Arc<MappedFile>> {
        let exponents = if let Spread::Nibbles { exponents, .. } = &self.spread { Some(exponents) } else { None };
        self.runs.iter().chain(exponents).filter_map(|run| match &run.bytes {
            Bytes::Mapped(file) => Some(file),
            Bytes::Computed(_) | Bytes::Absent { .. } => None,
        })
    }

    /// Whether its rows cannot be read.
    pub(crate) fn is_absent(&self) -> bool {
        matches!(self.runs[0].bytes, Bytes::Absent { .. })
    }

    fn run_rows(&self) -> usize {
        self.rows / self.runs.len()
    }

    fn locate(&self, row: usize) -> (&Run, usize) {
        let run = &self.runs[row / self.run_rows()];
        (run, run.offset + row % self.run_rows() * self.row_stride)
    }

    /// A row as GGUF would store it.
    fn stored_row<'a>(&self, run: &'a Run, offset: usize) -> Cow<'a, [u8]> {
        let bytes = run.bytes.starting_at(offset);
        match &self.spread {
            Spread::Whole => bytes[..self.row_bytes].into(),
            Spread::Strided(stride) => {
                let floats = bytes.chunks(*stride).take(self.cols);
                floats.flat_map(|float| &float[..self.stored_type.block_bytes]).copied().collect()
            }
            Spread::Nibbles { start, exponents } => {
                let exponents = exponents.bytes.starting_at(exponents.offset + (offset - start) / 16);
                let block = |(packed, &exponent): (&[u8; 16], &u8)| {
                    let nibble = |index: usize| (packed[index / 2] >> (index % 2 * 4)) & 15;
                    let codes: [u8; 16] = std::array::from_fn(|index| nibble(index) | (nibble(index + 16) << 4));
                    [exponent].into_iter().chain(codes)
                };
                bytes[..self.row_bytes].as_chunks().0.iter().zip(exponents).flat_map(block).collect()
            }
        }
    }

    /// `out` was made by `Row::zeros(self.weight_type.layout, self.cols)`.
    pub fn read_row(&self, row: usize, out: &mut Row) {
        assert!(row < self.rows, "row {row} of a tensor with {}", self.rows);
        let (run, offset) = self.locate(row);
        let whole = self.stored_row(run, offset);
        let mut stored = &whole[..];
        let reordered;
        if let Some(len) = self.row_bytes.checked_div(self.column_order.len()) {
            reordered = self.column_order.iter().map(|run| &stored[run * len..][..len]).collect::<Vec<_>>().concat();
            stored = &reordered;
        }
        if let Some(hadamard) = &self.folding {
            let (mut own, mut floats) = (Row::zeros(self.stored_type.layout, self.cols), vec![0.0; self.cols]);
            self.stored_type.split_row(stored, &mut own);
            Row { factor: run.factor, ..own }.dequantise(&mut floats);
            hadamard.apply(&mut floats);
            out.codes.as_chunks_mut().0.iter_mut().zip(floats).for_each(|(bytes, x)| *bytes = x.to_le_bytes());
        } else if self.stored_type.layout == self.weight_type.layout {
            out.factor = run.factor;
            self.stored_type.split_row(stored, out);
        } else {
            self.stored_type.quantise_row(stored, out);
        }
    }

    /// Every weight, row after row.
    pub fn read_floats(&self) -> Vec<f32> {
        let mut row = Row::zeros(self.weight_type.layout, self.cols);
        let mut floats = vec![0.0; self.rows * self.cols];
        for (index, out) in floats.chunks_mut(self.cols).enumerate() {
            self.read_row(index, &mut row);
            row.dequantise(out);
        }
        floats
    }
}

/// Maps a file, unless it is one of the things that a failed download leaves under a model's name.
pub fn map_file(path: &Path) -> Result<Arc<MappedFile>, ModelError> {
    let io = |error| ModelError::io(path, error);
    // Opening a pipe would block.
    if !std::fs::metadata(path).map_err(io)?.is_file() {
        return Err(ModelError::foreign(path, "not a regular file", "give the path of a file"));
    }
    let map = MappedFile::open(path).map_err(io)?;
    let head = &map[..map.len().min(256)];
    let start = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    let (found, remedy) = if map.is_empty() {
        ("empty", "download it again")
    } else if head == [0; 256] {
        ("blank at its start, like an unfinished download", "let the download finish, or download it again")
    } else if start.starts_with(b"<!doctype") || start.starts_with(b"<html") {
        ("an HTML page", "download the file itself: on Hugging Face its address has /resolve/, not /blob/")
    } else if start.starts_with(b"version https://git-lfs") {
        ("a Git LFS pointer", "run `git lfs pull` in its repository to fetch the file itself")
    } else {
        return Ok(Arc::new(map));
    };
    Err(ModelError::foreign(path, found, remedy))
}

/// Comes after a file's bytes have been used, and before what came of them is trusted.
pub(crate) fn check_unchanged(file: &MappedFile) -> Result<(), ModelError> {
    if file.may_have_changed() { Err(ModelError::Changed(file.path().to_owned())) } else { Ok(()) }
}
