//! PowerInfer's kernel language and weight layouts.
//!
//! A [`Kernel`] is made with a [`Builder`], checked by [`verify`], printed with `Display`, and run by a back end or by
//! the [`interpreter`].

mod block;
mod builder;
pub mod choices;
pub mod grams;
pub mod interpreter;
mod kernel;
pub mod layout;
mod nesting;
pub mod picks;
mod print;
pub mod table;
pub mod task;
mod verify;

pub use block::{BlockOp, Choice, CodedSpan, ScalesOf};
pub use builder::{Bool, Builder, Float, Int, IntVariable, IntoFloat, IntoInt, Pointer, Variable};
pub use kernel::{
    Address, BinaryOp, Element, Expr, Extent, Kernel, Memory, Param, Shape, Statement, Type, UnaryOp, Value, Var,
};
pub use verify::{Verified, VerifyError, verify};
