//! Reads the step table from inside a kernel.

use kernels_ir::table::{self, PAGE_TOKENS};
use kernels_ir::{Bool, Builder, Extent, Float, Int, Pointer};

use crate::ops::Rows;

#[derive(Clone, Copy)]
pub(crate) struct StepTable<'k>(&'k Builder, Pointer<'k>);

#[derive(Clone, Copy)]
pub(crate) struct StepRow<'k> {
    pub token: Int<'k>,
    pub position: Int<'k>,
    /// The first position that it sees.
    pub floor: Int<'k>,
    pub sequence: Int<'k>,
    /// For a row that sees only some blocks, its list of those instead.
    pub page_list: Pointer<'k>,
}

/// See [`table::SPOT_WORDS`].
#[derive(Clone, Copy)]
pub(crate) struct Spot<'k>(Pointer<'k>);

impl<'k> StepTable<'k> {
    pub fn new(k: &'k Builder) -> Self {
        Self(k, k.param("table", Extent::Table))
    }

    /// How many of the rows take part. It is never 0, so a kernel for one row need not ask.
    pub fn count(self, rows: Rows) -> Int<'k> {
        match rows {
            Rows { capacity: 1, .. } => self.0.int(1),
            Rows { wanted: true, .. } => self.1.at(table::WANTED_COUNT).int(),
            Rows { wanted: false, .. } => self.1.at(table::ROW_COUNT).int(),
        }
    }

    /// See [`table::CPU_PACE`].
    pub fn cpu_pace(self) -> Float<'k> {
        self.1.at(table::CPU_PACE).float()
    }

    /// Whether a row of a step of decoding is there for good; see [`table::TENTATIVE`].
    pub fn is_certain(self, row: Int<'k>) -> Bool<'k> {
        ((self.1.at(table::TENTATIVE).int() >> row) & 1).equals(0)
    }

    /// The row of the step that the `index`th of these rows stands for.
    pub fn source(self, rows: Rows, index: Int<'k>) -> Int<'k> {
        if rows.wanted { self.1.at(index + table::WANTED_ROWS).int() } else { index }
    }

    pub fn spot(self, index: Int<'k>) -> Spot<'k> {
        let words = self.1.at(index * table::ROW_WORDS + table::ROWS).ints::<{ table::ROW_WORDS }>();
        Spot(self.1.at(self.1.at(words[table::PAGE_LIST] - 1).int() + words[table::POSITION] * table::SPOT_WORDS))
    }

    pub fn row(self, index: Int<'k>) -> StepRow<'k> {
        let words = self.1.at(index * table::ROW_WORDS + table::ROWS).ints::<{ table::ROW_WORDS }>();
        StepRow {
            token: words[table::TOKEN],
            position: words[table::POSITION],
            floor: self.0.int(0),
            sequence: words[table::SEQUENCE],
            page_list: self.1.at(words[table::PAGE_LIST]),
        }
    }
}

impl<'k> StepRow<'k> {
    /// Where the page of the first position that it sees starts.
    pub fn first_read(self) -> Int<'k> {
        self.floor / PAGE_TOKENS * PAGE_TOKENS
    }

    /// The page that holds a position of this row's sequence, up to the row's own.
    pub fn page_of(self, position: Int<'k>) -> Int<'k> {
        self.page_list.at(position / PAGE_TOKENS).int()
    }
}

impl<'k> Spot<'k> {
    fn halves(self, word: usize) -> [Int<'k>; 2] {
        let both = self.0.at(word).int();
        [both & 0xffff, both >> 16]
    }

    /// The positions that it may see before its own, and after.
    pub fn sight(self) -> [Int<'k>; 2] {
        self.halves(table::SIGHT)
    }

    pub fn turn(self) -> Int<'k> {
        self.0.at(table::TURN).int()
    }

    /// Its row and its column.
    pub fn cell(self) -> [Int<'k>; 2] {
        self.halves(table::CELL)
    }

    pub fn shape(self) -> [Int<'k>; 2] {
        self.halves(table::SHAPE)
    }
}
