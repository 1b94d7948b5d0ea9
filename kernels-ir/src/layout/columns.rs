//! The arrangement of a coded matrix in which any of its columns can be left out, or passed over.
//!
//! Each column's codes lie together, and every scale stays with its original group of columns. So single columns move
//! without changing any weight. There are three parts:
//!
//! 1. The *index* has two words for each span of the original columns: a mask of those that are stored, and how many
//!    stored ones come before.
//! 2. The *scales* follow block by block, each with the [`ScalePlanes`] of all rows.
//! 3. The *codes* follow column by column. A column is cut into *runs* of rows, and a run has whole lines of each field.
//!    A line holds a *band* of 64 rows, or several in the same bytes, in the order of [`band_byte`].

use super::{Coding, Field, LINE_BYTES, Row, SPAN, padded};

/// Rows in a band.
pub const BAND_ROWS: usize = LINE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Columns {
    pub coding: Coding,
    pub rows: usize,
    /// The blocks of the original matrix, from the first that has a stored column to the last.
    pub blocks: usize,
    /// The stored columns.
    pub cols: usize,
}

/// Where the planes of a block's scales start, in bytes for each row. They are those of [`super::Planes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScalePlanes {
    pub group_minimums: usize,
    pub scales: usize,
    pub minimums: usize,
    pub end: usize,
}

/// The byte of its line that holds a row of a band. Interleaving four columns then gives vectors of adjacent rows,
/// whatever their width.
pub const fn band_byte(row: usize) -> usize {
    row / 4 % 4 * 16 + row / 16 % 4 * 4 + row % 4
}

impl Coding {
    #[inline(always)]
    pub const fn block_groups(self) -> usize {
        self.block_cols() / self.group as usize
    }

    /// The fewest rows that fill whole lines of every field.
    #[inline(always)]
    pub const fn run_rows(self) -> usize {
        (8 * BAND_ROWS) >> self.bits.trailing_zeros()
    }

    #[inline(always)]
    pub const fn run_bytes(self) -> usize {
        self.run_rows() * self.bits as usize / 8
    }

    /// Where a field's plane starts in a run.
    #[inline(always)]
    pub const fn run_offset(self, field: Field) -> usize {
        self.run_rows() * field.shift / 8
    }

    /// The line of its run that holds a field of a band, as an offset, and the position of its bits in each byte.
    #[inline(always)]
    pub const fn locate_band(self, field: Field, band: usize) -> (usize, usize) {
        (self.run_offset(field) + band * field.bits / 8 * LINE_BYTES, band * field.bits % 8)
    }

    #[inline(always)]
    pub const fn scale_planes(self) -> ScalePlanes {
        let group_minimums = if self.two_level { self.block_groups() } else { 0 };
        let scales = if self.minimums { 2 * group_minimums } else { group_minimums };
        ScalePlanes { group_minimums, scales, minimums: scales + 2, end: scales + if self.minimums { 4 } else { 2 } }
    }
}

impl Columns {
    /// For these ascending columns of a matrix, of which there is at least one.
    pub fn new(coding: Coding, rows: usize, cols: &[usize]) -> Self {
        let block = |col: usize| col / coding.block_cols();
        Self { coding, rows, blocks: block(cols[cols.len() - 1]) + 1 - block(cols[0]), cols: cols.len() }
    }

    /// The original columns that the blocks cover.
    pub const fn width(self) -> usize {
        self.blocks * self.coding.block_cols()
    }

    /// With the zeros that fill the last run.
    pub const fn stored_rows(self) -> usize {
        padded(self.rows).next_multiple_of(self.coding.run_rows())
    }

    pub const fn column_bytes(self) -> usize {
        self.stored_rows() / self.coding.run_rows() * self.coding.run_bytes()
    }

    /// A product reads several columns side by side. At a round distance they would share a few sets of the CPU's cache.
    pub const fn column_stride(self) -> usize {
        self.column_bytes() + if self.column_bytes().is_multiple_of(1024) { LINE_BYTES } else { 0 }
    }

    pub const fn scales_offset(self) -> usize {
        (self.width() / SPAN * 8).next_multiple_of(LINE_BYTES)
    }

    pub const fn block_scale_bytes(self) -> usize {
        self.coding.scale_planes().end * self.stored_rows()
    }

    pub const fn codes_offset(self) -> usize {
        self.scales_offset() + self.blocks * self.block_scale_bytes()
    }

    pub const fn len_bytes(self) -> usize {
        self.codes_offset() + self.cols * self.column_stride()
    }

    /// The words of the index, for the columns that [`Self::new`] was given.
    pub fn index(self, cols: &[usize]) -> Vec<u32> {
        let (first, mut masks) = (self.first_block(cols) * self.coding.block_cols(), vec![0u32; self.width() / SPAN]);
        cols.iter().for_each(|col| masks[(col - first) / SPAN] |= 1 << (col % SPAN));
        let starts = masks.iter().scan(0, |end, mask| Some(std::mem::replace(end, *end + mask.count_ones())));
        masks.iter().zip(starts).flat_map(|(&mask, start)| [mask, start]).collect()
    }

    fn first_block(self, cols: &[usize]) -> usize {
        cols[0] / self.coding.block_cols()
    }

    /// The fields of a row's codes: each with its byte in a column, and the position of its bits there.
    fn fields(self, row: usize) -> impl Iterator<Item = (Field, usize, usize)> {
        let (coding, run_rows) = (self.coding, self.coding.run_rows());
        coding.planes().fields().map(move |field| {
            let (line, position) = coding.locate_band(field, row % run_rows / BAND_ROWS);
            (field, row / run_rows * coding.run_bytes() + line + band_byte(row), position)
        })
    }

    /// Where a row's scale lies in a plane of a block, if each takes `size` bytes.
    fn scale_at(self, block: usize, plane: usize, size: usize, row: usize) -> usize {
        self.scales_offset() + block * self.block_scale_bytes() + plane * self.stored_rows() + size * row
    }

    /// Packs the rows of the band that starts at `first_row`. `out` is the whole matrix, and starts as zeros.
    pub fn pack_band(self, cols: &[usize], first_row: usize, rows: &[Row], out: &mut [u8]) {
        let (planes, groups, first) = (self.coding.scale_planes(), self.coding.block_groups(), self.first_block(cols));
        for (field, start, position) in self.fields(first_row) {
            for (&col, column) in cols.iter().zip(out[self.codes_offset()..].chunks_mut(self.column_stride())) {
                let line = &mut column[start..][..LINE_BYTES];
                for (index, row) in rows.iter().enumerate() {
                    line[band_byte(index)] |= (row.codes[col] >> field.shift & field.mask()) << position;
                }
            }
        }
        for (block, (index, row)) in (0..self.blocks).flat_map(|b| (first_row..).zip(rows).map(move |row| (b, row))) {
            for group in 0..if self.coding.two_level { groups } else { 0 } {
                let own = (first + block) * groups + group;
                out[self.scale_at(block, group, 1, index)] = row.group_scales[own] as u8;
                if let Some(&minimum) = row.group_minimums.get(own) {
                    out[self.scale_at(block, planes.group_minimums + group, 1, index)] = minimum;
                }
            }
            for (plane, halves) in [(planes.scales, &row.scales), (planes.minimums, &row.minimums)] {
                if let Some(half) = halves.get(first + block) {
                    out[self.scale_at(block, plane, 2, index)..][..2].copy_from_slice(&half.to_le_bytes());
                }
            }
        }
    }

    /// Undoes [`Self::pack_band`] for one row, filling the stored columns of `row` and their blocks' scales.
    pub fn unpack_row(self, cols: &[usize], matrix: &[u8], index: usize, row: &mut Row) {
        let (planes, groups, first) = (self.coding.scale_planes(), self.coding.block_groups(), self.first_block(cols));
        cols.iter().for_each(|&col| row.codes[col] = 0);
        for (field, byte, position) in self.fields(index) {
            for (&col, column) in cols.iter().zip(matrix[self.codes_offset()..].chunks(self.column_stride())) {
                row.codes[col] |= (column[byte] >> position & field.mask()) << field.shift;
            }
        }
        for block in 0..self.blocks {
            for group in 0..if self.coding.two_level { groups } else { 0 } {
                let own = (first + block) * groups + group;
                row.group_scales[own] = matrix[self.scale_at(block, group, 1, index)] as i8;
                if let Some(minimum) = row.group_minimums.get_mut(own) {
                    *minimum = matrix[self.scale_at(block, planes.group_minimums + group, 1, index)];
                }
            }
            for (plane, halves) in [(planes.scales, &mut row.scales), (planes.minimums, &mut row.minimums)] {
                if let Some(half) = halves.get_mut(first + block) {
                    let at = self.scale_at(block, plane, 2, index);
                    *half = u16::from_le_bytes([matrix[at], matrix[at + 1]]);
                }
            }
        }
    }
}
