//! The kernel language as plain data: structured statements over 32-bit values.
//!
//! A kernel runs once for each thread of each workgroup of its grid. A CPU routine is a kernel whose workgroups have
//! one thread. Memory is reached only through parameters and byte offsets, never through raw pointers.

use serde::{Deserialize, Serialize};

use crate::BlockOp;

/// A number that is assigned once, and is visible to the end of its enclosing statement list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Value(pub u32);

/// A thread's mutable variable. It carries a number across iterations and out of branches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Var(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Type {
    /// 32 bits that wrap. Operations read them as unsigned unless they say otherwise.
    Int,
    Float,
    Bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Kernel {
    /// Lower-case ASCII letters, digits and underscores.
    pub name: String,
    pub shape: Shape,
    pub params: Vec<Param>,
    /// Memory that a workgroup's threads share. It starts out unwritten.
    pub shared_bytes: u32,
    /// Indexed by [`Value`].
    pub values: Vec<Type>,
    /// Indexed by [`Var`].
    pub vars: Vec<Type>,
    pub body: Vec<Statement>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// Workgroups along each axis.
    pub grid: [u32; 3],
    /// Threads in a workgroup.
    pub threads: u32,
    /// Consecutive threads that [`Expr::ShuffleXor`] and [`Statement::Mma`] work across.
    pub subgroup: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Param {
    pub name: String,
    /// A parameter that is not written must not overlap one that is.
    pub written: bool,
    pub extent: Extent,
}

/// How much memory a parameter reaches. The compiler sizes scratch buffers from these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Extent {
    Bytes(u64),
    /// This many bytes for each page of the cache.
    PerPage(u64),
    /// This many bytes for each slot of recurrent state.
    PerSlot(u64),
    /// The step table.
    Table,
    /// For a routine: so many items that count as lying one after another, and may each be anywhere. It is passed their
    /// addresses. No access spans two.
    Items {
        count: u32,
        item_bytes: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Memory {
    Param(u32),
    Shared,
}

/// The byte at `offset + displacement`. The sum must not wrap, and must be a multiple of the size accessed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub memory: Memory,
    pub offset: Value,
    pub displacement: u32,
}

/// What one value of a load or a store takes in memory. Narrow loads extend with zeros, and narrow stores truncate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Element {
    Byte,
    Half,
    /// An `Int` or a `Float`. Only words are moved two or four at a time.
    Word,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Statement {
    Let(Value, Expr),
    Set(Var, Value),
    Load {
        results: Vec<Value>,
        element: Element,
        address: Address,
    },
    Store {
        values: Vec<Value>,
        element: Element,
        address: Address,
    },
    If {
        condition: Value,
        #[serde(deserialize_with = "crate::nesting::body")]
        body: Vec<Statement>,
    },
    /// Runs while `index`, which goes from `start` by `step`, is below `end`. Threads may have different bounds.
    For {
        index: Value,
        start: Value,
        end: Value,
        step: u32,
        #[serde(deserialize_with = "crate::nesting::body")]
        body: Vec<Statement>,
    },
    /// Orders the workgroup's use of shared memory. All its threads must reach it.
    Barrier,
    /// A tensor core's product of 16 rows and 8 columns, four words deep for each word of `b`. With integer results a
    /// word holds four signed bytes, and with float results two `f16`. From sm_80 on, it may also be a float, of which
    /// only the top 19 bits count, and `b` then has one.
    ///
    /// All 32 threads of a subgroup must reach it. With `g = lane / 4` and `t = lane % 4`: `a[2j]` and `a[2j + 1]` hold
    /// word `4j + t` of rows `g` and `g + 8`; `b[j]` holds that word of column `g`; and the results are columns `2t`
    /// and `2t + 1` of row `g`, then of row `g + 8`. The sums begin at `starts`.
    Mma {
        results: [Value; 4],
        a: Vec<Value>,
        b: Vec<Value>,
        starts: [Value; 4],
    },
    /// Only in CPU routines.
    Block {
        op: BlockOp,
        addresses: Vec<Address>,
        counts: Vec<Value>,
    },
    /// Starts to copy 16 bytes of a parameter into shared memory, where they are after the next barrier. It is for the
    /// cards that have [`Self::Mma`].
    Stage {
        from: Address,
        to: Address,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Expr {
    /// The bits of the number.
    Const(Type, u32),
    /// The thread's index in its workgroup.
    Thread,
    /// The workgroup's index along an axis of the grid.
    Workgroup(u8),
    Get(Var),
    Unary(UnaryOp, Value),
    Binary(BinaryOp, Value, Value),
    /// `a × b + c` on floats. A GPU rounds it once, and a CPU once or twice.
    MulAdd(Value, Value, Value),
    /// The second operand if the first is true, else the third.
    Select(Value, Value, Value),
    /// The dot product of four unsigned bytes and four signed bytes, plus the third operand.
    Dot4(Value, Value, Value),
    /// Replaces each byte, which is below 16, by its entry in the table.
    Lookup([u8; 16], Value),
    /// The value in the thread whose index is this one's XOR the mask. The whole subgroup must reach it.
    ShuffleXor(Value, u32),
    /// `a × b + c` on each of the two `f16` in a word, rounded once. It is for the cards that have [`Statement::Mma`].
    MulAddHalves(Value, Value, Value),
    /// A word of the `f16` nearest to two floats, the first in its low half. It is for the same cards.
    PackHalves(Value, Value),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum UnaryOp {
    Abs,
    Sqrt,
    Exp,
    /// The natural logarithm.
    Log,
    /// Accurate for any argument, and so only in CPU routines.
    Sin,
    /// Accurate for any argument, and so only in CPU routines.
    Cos,
    /// Reads the integer as signed.
    IntToFloat,
    /// To the nearest signed integer, ties to even.
    Round,
    /// Reads the low 16 bits as an `f16`.
    HalfToFloat,
    /// The bits of the nearest `f16`.
    FloatToHalf,
    BitsToFloat,
    FloatToBits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// On floats, within two units in the last place.
    Div,
    /// On floats, the result for a NaN operand is unspecified.
    Min,
    /// On floats, the result for a NaN operand is unspecified.
    Max,
    Less,
    /// On integers.
    Equal,
    /// On integers, like the operations below.
    Rem,
    /// Also on booleans.
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    /// Copies the sign bit.
    ShiftRightSigned,
}

impl Element {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Byte => 1,
            Self::Half => 2,
            Self::Word => 4,
        }
    }
}

impl UnaryOp {
    /// The types of the operand and the result.
    pub const fn types(self) -> (Type, Type) {
        match self {
            Self::Abs | Self::Sqrt | Self::Exp | Self::Log | Self::Sin | Self::Cos => (Type::Float, Type::Float),
            Self::IntToFloat | Self::HalfToFloat | Self::BitsToFloat => (Type::Int, Type::Float),
            Self::Round | Self::FloatToHalf | Self::FloatToBits => (Type::Float, Type::Int),
        }
    }
}

impl BinaryOp {
    /// The type of the result, if the operation takes two operands of this type.
    pub const fn result(self, operands: Type) -> Option<Type> {
        match (self, operands) {
            (Self::And, Type::Bool) => Some(Type::Bool),
            (_, Type::Bool) => None,
            (Self::Less, _) | (Self::Equal, Type::Int) => Some(Type::Bool),
            (Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Min | Self::Max, _) | (_, Type::Int) => {
                Some(operands)
            }
            _ => None,
        }
    }

    /// The result on integers or booleans. Dividing by zero gives zero here, and is undefined in a back end.
    #[inline(always)]
    pub fn on_ints(self, a: u32, b: u32) -> u32 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.checked_div(b).unwrap_or(0),
            Self::Rem => a.checked_rem(b).unwrap_or(0),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Less => u32::from(a < b),
            Self::Equal => u32::from(a == b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::ShiftLeft => a.wrapping_shl(b),
            Self::ShiftRight => a.wrapping_shr(b),
            Self::ShiftRightSigned => (a as i32).wrapping_shr(b) as u32,
        }
    }
}

impl Expr {
    pub fn operands(&self) -> Vec<Value> {
        match *self {
            Self::Const(..) | Self::Thread | Self::Workgroup(_) | Self::Get(_) => vec![],
            Self::Unary(_, a) | Self::Lookup(_, a) | Self::ShuffleXor(a, _) => vec![a],
            Self::Binary(_, a, b) | Self::PackHalves(a, b) => vec![a, b],
            Self::MulAdd(a, b, c) | Self::Select(a, b, c) | Self::Dot4(a, b, c) | Self::MulAddHalves(a, b, c) => {
                vec![a, b, c]
            }
        }
    }
}

impl Statement {
    /// The values that the statement itself reads, without those of its body.
    pub fn operands(&self) -> Vec<Value> {
        match self {
            Self::Let(_, expr) => expr.operands(),
            Self::Set(_, value) | Self::If { condition: value, .. } => vec![*value],
            Self::Load { address, .. } => vec![address.offset],
            Self::Store { values, address, .. } => [values.as_slice(), &[address.offset]].concat(),
            Self::For { start, end, .. } => vec![*start, *end],
            Self::Barrier => vec![],
            Self::Mma { a, b, starts, .. } => [a.as_slice(), b, starts].concat(),
            Self::Stage { from, to } => vec![from.offset, to.offset],
            Self::Block { addresses, counts, .. } => addresses.iter().map(|a| a.offset).chain(counts.clone()).collect(),
        }
    }

    /// The values that the statement defines for those after it.
    pub fn results(&self) -> &[Value] {
        match self {
            Self::Let(value, _) => std::slice::from_ref(value),
            Self::Load { results, .. } => results,
            Self::Mma { results, .. } => results,
            _ => &[],
        }
    }
}

impl Kernel {
    pub fn type_of(&self, value: Value) -> Type {
        self.values[value.0 as usize]
    }
}
