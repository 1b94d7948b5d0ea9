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
    pub sequence: Int<'k>,
    /// For a row that sees only some blocks, its list of those instead.
    pub page_list: Pointer<'k>,
}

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

    pub fn row(self, index: Int<'k>) -> StepRow<'k> {
        let words = self.1.at(index * table::ROW_WORDS + table::ROWS).ints::<{ table::ROW_WORDS }>();
        StepRow {
            token: words[table::TOKEN],
            position: words[table::POSITION],
            sequence: words[table::SEQUENCE],
            page_list: self.1.at(words[table::PAGE_LIST]),
        }
    }
}

impl<'k> StepRow<'k> {
    /// The page that holds a position of this row's sequence, up to the row's own.
    pub fn page_of(self, position: Int<'k>) -> Int<'k> {
        self.page_list.at(position / PAGE_TOKENS).int()
    }
}
