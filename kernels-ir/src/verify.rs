//! Checks a kernel before any back end sees it.
//!
//! - The name is a plain identifier, and the shape is within what every device launches.
//! - Every value is defined once, and used only where it is in scope.
//! - Operands, results and variables have the types that their operation takes.
//! - Loads and stores move one element, or two or four words, and stores go to written parameters.
//! - Loops advance.
//! - Collectives fit the subgroup, and operations for the CPU appear only in one-thread kernels.
//!
//! Bounds, alignment, races and divergence depend on data, so the interpreter checks those.

use crate::{Address, Element, Expr, Kernel, Memory, Statement, Type, UnaryOp, Value, Var};

/// A kernel that passed [`verify`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Verified(Kernel);

#[derive(Debug, thiserror::Error)]
#[error("kernel {kernel:?} is malformed: {problem}")]
pub struct VerifyError {
    pub kernel: String,
    pub problem: String,
}

impl std::ops::Deref for Verified {
    type Target = Kernel;
    fn deref(&self) -> &Kernel {
        &self.0
    }
}

pub fn verify(kernel: Kernel) -> Result<Verified, VerifyError> {
    let mut checker = Checker { kernel: &kernel, states: vec![State::Undefined; kernel.values.len()] };
    match checker.header().and_then(|()| checker.body(&kernel.body)) {
        Ok(()) => Ok(Verified(kernel)),
        Err(problem) => Err(VerifyError { kernel: kernel.name, problem }),
    }
}

type Check<T = ()> = Result<T, String>;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Undefined,
    InScope,
    OutOfScope,
}

struct Checker<'a> {
    kernel: &'a Kernel,
    states: Vec<State>,
}

fn require(holds: bool, problem: &str) -> Check {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}

impl Checker<'_> {
    fn header(&self) -> Check {
        let Kernel { name, shape, .. } = self.kernel;
        let plain = name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_');
        require(plain && name.starts_with(|c: char| c.is_ascii_lowercase()), "its name is not an identifier")?;
        let [x, y, z] = shape.grid;
        require(x >= 1 && (1..65_536).contains(&y) && (1..65_536).contains(&z), "its grid is empty or too large")?;
        let whole = shape.subgroup.is_power_of_two() && shape.threads.is_multiple_of(shape.subgroup);
        require(
            whole && (1..=1024).contains(&shape.threads),
            "a workgroup must be whole subgroups, up to 1,024 threads",
        )
    }

    fn body(&mut self, statements: &[Statement]) -> Check {
        for statement in statements {
            self.statement(statement)?;
        }
        for value in statements.iter().flat_map(Statement::results) {
            self.states[value.0 as usize] = State::OutOfScope;
        }
        Ok(())
    }

    fn statement(&mut self, statement: &Statement) -> Check {
        for value in statement.operands() {
            if self.states.get(value.0 as usize) != Some(&State::InScope) {
                return Err(format!("{value} is not in scope"));
            }
        }
        statement.results().iter().try_for_each(|&value| self.define(value))?;
        match statement {
            Statement::Let(value, expr) => self.expect(&[*value], self.expr(expr)?),
            Statement::Set(var, value) => self.expect(&[*value], self.var(*var)?),
            Statement::Load { results, element, address } => self.access(results, *element, address, false),
            Statement::Store { values, element, address } => self.access(values, *element, address, true),
            Statement::If { condition, body } => self.expect(&[*condition], Type::Bool).and_then(|()| self.body(body)),
            Statement::For { index, start, end, step, body } => {
                require(*step > 0, "a loop's step is zero")?;
                self.define(*index)?;
                self.expect(&[*index, *start, *end], Type::Int)?;
                self.body(body)?;
                self.states[index.0 as usize] = State::OutOfScope;
                Ok(())
            }
            Statement::Barrier => Ok(()),
            Statement::Mma { results, a, b, starts } => {
                require(self.kernel.shape.subgroup == 32, "mma needs subgroups of 32")?;
                let is_float = self.kernel.type_of(results[0]) == Type::Float;
                require(matches!((a.len(), b.len()), (2, 1) | (4, 2)), "mma has the wrong number of operands")?;
                self.expect(
                    &[a.as_slice(), b].concat(),
                    if is_float && b.len() == 1 { Type::Float } else { Type::Int },
                )?;
                self.expect(&[*results, *starts].concat(), if is_float { Type::Float } else { Type::Int })
            }
            Statement::Stage { from, to } => {
                require(self.kernel.shape.subgroup == 32, "staging needs subgroups of 32")?;
                let inward = from.memory != Memory::Shared && to.memory == Memory::Shared;
                require(inward, "staging must go from a parameter to shared memory")?;
                self.address(from, false).and_then(|()| self.address(to, true))
            }
            Statement::Block { op, addresses, counts } => {
                let (written, count) = op.signature();
                self.cpu_only()?;
                require((addresses.len(), counts.len()) == (written.len(), count), "a block has the wrong operands")?;
                addresses.iter().zip(written).try_for_each(|(address, &written)| self.address(address, written))?;
                self.expect(counts, Type::Int)
            }
        }
    }

    fn expr(&self, expr: &Expr) -> Check<Type> {
        let operands = |ty: Type| self.expect(&expr.operands(), ty).map(|()| ty);
        match *expr {
            Expr::Const(ty, bits) => require(ty != Type::Bool || bits < 2, "a boolean is not 0 or 1").map(|()| ty),
            Expr::Thread => Ok(Type::Int),
            Expr::Workgroup(axis) => require(axis < 3, "the grid has three axes").map(|()| Type::Int),
            Expr::Get(var) => self.var(var),
            Expr::Unary(op, _) => {
                if matches!(op, UnaryOp::Sin | UnaryOp::Cos) {
                    self.cpu_only()?;
                }
                operands(op.types().0).map(|_| op.types().1)
            }
            Expr::Binary(op, a, _) => {
                let ty = operands(self.kernel.type_of(a))?;
                op.result(ty).ok_or_else(|| format!("{op:?} does not take {ty:?}"))
            }
            Expr::MulAdd(..) => operands(Type::Float),
            Expr::Dot4(..) | Expr::Lookup(..) => operands(Type::Int),
            Expr::MulAddHalves(..) | Expr::PackHalves(..) => {
                require(self.kernel.shape.subgroup == 32, "halves need subgroups of 32")?;
                operands(if matches!(expr, Expr::PackHalves(..)) { Type::Float } else { Type::Int }).map(|_| Type::Int)
            }
            Expr::Select(condition, a, b) => {
                self.expect(&[condition], Type::Bool)?;
                self.expect(&[b], self.kernel.type_of(a)).map(|()| self.kernel.type_of(a))
            }
            Expr::ShuffleXor(_, mask) => {
                require(mask < self.kernel.shape.subgroup, "a shuffle leaves its subgroup")?;
                operands(Type::Float)
            }
        }
    }

    fn access(&self, values: &[Value], element: Element, address: &Address, written: bool) -> Check {
        let word = element == Element::Word;
        require(values.len() == 1 || word && matches!(values.len(), 2 | 4), "an access has a bad number of values")?;
        let float = word && self.kernel.type_of(values[0]) == Type::Float;
        self.expect(values, if float { Type::Float } else { Type::Int })?;
        self.address(address, written)
    }

    fn address(&self, address: &Address, written: bool) -> Check {
        if let Memory::Param(index) = address.memory {
            let param = self.kernel.params.get(index as usize).ok_or("an address names no parameter")?;
            require(param.written || !written, "a store goes to a read-only parameter")?;
        }
        self.expect(&[address.offset], Type::Int)
    }

    fn cpu_only(&self) -> Check {
        require(self.kernel.shape.threads == 1, "an operation for the CPU is in a kernel with many threads")
    }

    fn var(&self, var: Var) -> Check<Type> {
        self.kernel.vars.get(var.0 as usize).copied().ok_or_else(|| format!("{var} is not declared"))
    }

    fn define(&mut self, value: Value) -> Check {
        match self.states.get_mut(value.0 as usize) {
            Some(state @ State::Undefined) => *state = State::InScope,
            _ => return Err(format!("{value} is undeclared or defined twice")),
        }
        Ok(())
    }

    fn expect(&self, values: &[Value], ty: Type) -> Check {
        match values.iter().find(|&&value| self.kernel.type_of(value) != ty) {
            Some(value) => Err(format!("{value} is not {ty:?}")),
            None => Ok(()),
        }
    }
}
