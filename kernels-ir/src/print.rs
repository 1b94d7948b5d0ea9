//! Prints a kernel as text, for `inspect --emit` and for reading in a debugger.

use std::fmt::{Display, Formatter, Result};

use crate::{Address, Expr, Kernel, Memory, Statement, Type, Value, Var};

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "v{}", self.0)
    }
}

impl Display for Var {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        write!(f, "var{}", self.0)
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let operands = list(&self.operands());
        match *self {
            Self::Const(Type::Float, bits) => write!(f, "{:?}", f32::from_bits(bits)),
            Self::Const(_, bits) => write!(f, "{bits}"),
            Self::Thread => f.write_str("thread"),
            Self::Workgroup(axis) => write!(f, "workgroup[{axis}]"),
            Self::Get(var) => var.fmt(f),
            Self::Unary(op, _) => write!(f, "{op:?} {operands}"),
            Self::Binary(op, ..) => write!(f, "{op:?} {operands}"),
            Self::MulAdd(..) => write!(f, "MulAdd {operands}"),
            Self::MulAddHalves(..) => write!(f, "MulAddHalves {operands}"),
            Self::PackHalves(..) => write!(f, "PackHalves {operands}"),
            Self::Select(..) => write!(f, "Select {operands}"),
            Self::Dot4(..) => write!(f, "Dot4 {operands}"),
            Self::Lookup(table, _) => write!(f, "Lookup {operands} in {table:?}"),
            Self::ShuffleXor(_, mask) => write!(f, "ShuffleXor {operands} by {mask}"),
        }
    }
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let Self { name, shape, shared_bytes, .. } = self;
        writeln!(f, "kernel {name}: grid {:?}, {} threads, {shared_bytes} shared bytes", shape.grid, shape.threads)?;
        for param in &self.params {
            writeln!(f, "  {} {}: {:?}", if param.written { "writes" } else { "reads" }, param.name, param.extent)?;
        }
        self.print(f, &self.body, 1)
    }
}

fn list(values: &[Value]) -> String {
    values.iter().map(Value::to_string).collect::<Vec<_>>().join(", ")
}

impl Kernel {
    fn place(&self, address: &Address) -> String {
        let memory = match address.memory {
            Memory::Param(index) => self.params.get(index as usize).map_or("?", |param| &param.name),
            Memory::Shared => "shared",
        };
        format!("{memory}[{} + {}]", address.offset, address.displacement)
    }

    fn print(&self, f: &mut Formatter<'_>, statements: &[Statement], depth: usize) -> Result {
        for statement in statements {
            let line = match statement {
                Statement::Let(value, expr) => format!("{value} = {expr}"),
                Statement::Set(var, value) => format!("{var} <- {value}"),
                Statement::Load { results, element, address } => {
                    format!("{} = {element:?} {}", list(results), self.place(address))
                }
                Statement::Store { values, element, address } => {
                    format!("{element:?} {} <- {}", self.place(address), list(values))
                }
                Statement::If { condition, .. } => format!("if {condition}:"),
                Statement::For { index, start, end, step, .. } => format!("for {index} in {start}..{end} by {step}:"),
                Statement::Barrier => "barrier".to_owned(),
                Statement::Mma { results, a, b, starts } => {
                    format!("{} = Mma [{}], [{}], [{}]", list(results), list(a), list(b), list(starts))
                }
                Statement::Stage { from, to } => format!("Stage {} <- {}", self.place(to), self.place(from)),
                Statement::Block { op, addresses, counts } => {
                    let places: Vec<String> = addresses.iter().map(|address| self.place(address)).collect();
                    format!("{op:?} {}; {}", places.join(", "), list(counts))
                }
            };
            writeln!(f, "{:indent$}{line}", "", indent = 2 * depth)?;
            if let Statement::If { body, .. } | Statement::For { body, .. } = statement {
                self.print(f, body, depth + 1)?;
            }
        }
        Ok(())
    }
}
