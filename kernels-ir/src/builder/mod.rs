//! Builds a kernel from ordinary Rust code.
//!
//! Rust's own loops and conditions run while building, and so unroll or vanish. [`Builder::when`] and
//! [`Builder::repeat`] make the ones that run in the kernel. Constants are folded, repeated expressions are shared
//! and unused ones dropped, so a template need not be frugal.

mod handles;

use std::cell::RefCell;
use std::collections::HashMap;

pub use handles::{Bool, Float, Int, IntVariable, IntoFloat, IntoInt, Pointer, Variable};

use crate::{BinaryOp, BlockOp, Expr, Extent, Kernel, Memory, Param, Shape, Statement, Type, Value, Var};

pub struct Builder {
    state: RefCell<State>,
}

struct State {
    kernel: Kernel,
    /// The expression of each value, where it has one.
    definitions: Vec<Option<Expr>>,
    scopes: Vec<Scope>,
}

#[derive(Default)]
struct Scope {
    body: Vec<Statement>,
    known: HashMap<Expr, Value>,
}

impl Builder {
    pub fn new(name: impl Into<String>, shape: Shape) -> Self {
        let kernel = Kernel {
            name: name.into(),
            shape,
            params: vec![],
            shared_bytes: 0,
            values: vec![],
            vars: vec![],
            body: vec![],
        };
        Self { state: RefCell::new(State { kernel, definitions: vec![], scopes: vec![Scope::default()] }) }
    }

    pub fn shape(&self) -> Shape {
        self.state.borrow().kernel.shape
    }

    /// Declares a parameter, or widens the one of that name. It counts as written once something stores through it.
    pub fn param(&self, name: &str, extent: Extent) -> Pointer<'_> {
        let index = {
            let params = &mut self.state.borrow_mut().kernel.params;
            let index = params.iter().position(|param| param.name == name).unwrap_or_else(|| {
                params.push(Param { name: name.to_owned(), written: false, extent });
                params.len() - 1
            });
            if let (Extent::Bytes(old), Extent::Bytes(new)) = (&mut params[index].extent, extent) {
                *old = new.max(*old);
            }
            index
        };
        Pointer::new(Memory::Param(index as u32), self.int(0))
    }

    /// Declares a parameter of a fixed size.
    pub fn buffer(&self, name: &str, len_bytes: usize) -> Pointer<'_> {
        self.param(name, Extent::Bytes(len_bytes as u64))
    }

    /// Reserves shared memory, aligned to 64 bytes.
    pub fn shared(&self, len_bytes: usize) -> Pointer<'_> {
        let start = self.state.borrow().kernel.shared_bytes;
        self.state.borrow_mut().kernel.shared_bytes += len_bytes.next_multiple_of(64) as u32;
        Pointer::new(Memory::Shared, self.int(start as usize))
    }

    pub fn int(&self, number: usize) -> Int<'_> {
        let bits = u32::try_from(number).expect("a kernel's constants fit in 32 bits");
        Int(self, self.define(Type::Int, Expr::Const(Type::Int, bits)))
    }

    pub fn float(&self, number: f32) -> Float<'_> {
        Float(self, self.define(Type::Float, Expr::Const(Type::Float, number.to_bits())))
    }

    pub fn thread(&self) -> Int<'_> {
        if self.shape().threads == 1 { self.int(0) } else { Int(self, self.define(Type::Int, Expr::Thread)) }
    }

    pub fn workgroup(&self, axis: u8) -> Int<'_> {
        let single = self.shape().grid[usize::from(axis)] == 1;
        if single { self.int(0) } else { Int(self, self.define(Type::Int, Expr::Workgroup(axis))) }
    }

    /// A float variable, set to `initial` here.
    pub fn variable<'k>(&'k self, initial: impl IntoFloat<'k>) -> Variable<'k> {
        let variable = Variable(self, self.declare(Type::Float));
        variable.set(initial);
        variable
    }

    /// An integer variable, set to `initial` here.
    pub fn int_variable<'k>(&'k self, initial: impl IntoInt<'k>) -> IntVariable<'k> {
        let variable = IntVariable(self, self.declare(Type::Int));
        variable.set(initial);
        variable
    }

    fn declare(&self, ty: Type) -> Var {
        let vars = &mut self.state.borrow_mut().kernel.vars;
        vars.push(ty);
        Var(vars.len() as u32 - 1)
    }

    pub fn when(&self, condition: Bool<'_>, then: impl FnOnce()) {
        match self.constant(condition.1) {
            Some(0) => {}
            Some(_) => then(),
            None => {
                let body = self.scoped(then);
                self.push(Statement::If { condition: condition.1, body });
            }
        }
    }

    /// Runs `each` for `start`, `start + step` and so on, while below `end`.
    pub fn repeat<'k>(
        &'k self,
        start: impl IntoInt<'k>,
        end: impl IntoInt<'k>,
        step: usize,
        each: impl FnOnce(Int<'k>),
    ) {
        let (start, end) = (start.into_int(self), end.into_int(self));
        if let (Some(first), Some(last)) = (self.constant(start.1), self.constant(end.1))
            && first < last
            && (last - first) as usize <= step
        {
            return each(start);
        }
        let index = self.fresh(Type::Int, None);
        let body = self.scoped(|| each(Int(self, index)));
        self.push(Statement::For { index, start: start.1, end: end.1, step: step as u32, body });
    }

    pub fn barrier(&self) {
        self.push(Statement::Barrier);
    }

    /// [`Statement::Mma`] on signed bytes.
    pub fn mma<'k>(&'k self, a: &[Int<'k>], b: &[Int<'k>], start: Int<'k>) -> [Int<'k>; 4] {
        self.tensor_product(Type::Int, [a, b].map(values), [start.1; 4]).map(|value| Int(self, value))
    }

    /// [`Statement::Mma`] on `f16`.
    pub fn mma_halves<'k>(&'k self, a: [Int<'k>; 4], b: [Int<'k>; 2], starts: [Float<'k>; 4]) -> [Float<'k>; 4] {
        self.tensor_product(Type::Float, [values(&a), values(&b)], starts.map(|start| start.1))
            .map(|value| Float(self, value))
    }

    /// [`Statement::Mma`] on floats that are cut short.
    pub fn mma_floats<'k>(&'k self, a: [Float<'k>; 2], b: Float<'k>, starts: [Float<'k>; 4]) -> [Float<'k>; 4] {
        let operands = [vec![a[0].1, a[1].1], vec![b.1]];
        self.tensor_product(Type::Float, operands, starts.map(|start| start.1)).map(|value| Float(self, value))
    }

    fn tensor_product(&self, ty: Type, [a, b]: [Vec<Value>; 2], starts: [Value; 4]) -> [Value; 4] {
        let results = [(); 4].map(|()| self.fresh(ty, None));
        self.push(Statement::Mma { results, a, b, starts });
        results
    }

    /// See [`Statement::Stage`].
    pub fn stage(&self, from: Pointer<'_>, to: Pointer<'_>) {
        self.push(Statement::Stage { from: from.address(false), to: to.address(true) });
    }

    pub fn block(&self, op: BlockOp, pointers: &[Pointer<'_>], counts: &[Int<'_>]) {
        let addresses = pointers.iter().zip(op.signature().0).map(|(pointer, &written)| pointer.address(written));
        let (addresses, counts) = (addresses.collect(), counts.iter().map(|count| count.1).collect());
        self.push(Statement::Block { op, addresses, counts });
    }

    pub fn finish(self) -> Kernel {
        let State { mut kernel, mut scopes, .. } = self.state.into_inner();
        kernel.body = scopes.remove(0).body;
        drop_unused(&mut kernel.body, &mut vec![false; kernel.values.len()]);
        kernel
    }

    fn scoped(&self, build: impl FnOnce()) -> Vec<Statement> {
        self.state.borrow_mut().scopes.push(Scope::default());
        build();
        self.state.borrow_mut().scopes.pop().expect("the scope was pushed above").body
    }

    fn push(&self, statement: Statement) {
        self.state.borrow_mut().scopes.last_mut().expect("the outermost scope stays").body.push(statement);
    }

    fn mark_written(&self, memory: Memory) {
        if let Memory::Param(index) = memory {
            self.state.borrow_mut().kernel.params[index as usize].written = true;
        }
    }

    fn fresh(&self, ty: Type, definition: Option<Expr>) -> Value {
        let mut state = self.state.borrow_mut();
        state.kernel.values.push(ty);
        state.definitions.push(definition);
        Value(state.definitions.len() as u32 - 1)
    }

    fn define(&self, ty: Type, expr: Expr) -> Value {
        if let Some(&value) = self.state.borrow().scopes.iter().rev().find_map(|scope| scope.known.get(&expr)) {
            return value;
        }
        let value = self.fresh(ty, Some(expr));
        self.push(Statement::Let(value, expr));
        if !matches!(expr, Expr::Get(_)) {
            self.state.borrow_mut().scopes.last_mut().expect("the outermost scope stays").known.insert(expr, value);
        }
        value
    }

    fn constant(&self, value: Value) -> Option<u32> {
        match self.state.borrow().definitions[value.0 as usize] {
            Some(Expr::Const(_, bits)) => Some(bits),
            _ => None,
        }
    }

    /// Splits an integer into a value and a constant that add up to it.
    fn split_constant(&self, value: Value) -> (Value, u32) {
        let definition = self.state.borrow().definitions[value.0 as usize];
        match definition {
            Some(Expr::Const(_, bits)) => (self.int(0).1, bits),
            Some(Expr::Binary(BinaryOp::Add, base, addend)) => self.constant(addend).map_or((value, 0), |c| (base, c)),
            _ => (value, 0),
        }
    }

    /// Defines an integer operation. Constant terms move outward, so that they end up in addresses' displacements.
    fn integer_op(&self, op: BinaryOp, a: Value, b: Value) -> Value {
        use BinaryOp::*;
        let ty = op.result(Type::Int).expect("every operation takes integers");
        let int = |bits: u32| self.int(bits as usize).1;
        match (op, self.constant(a), self.constant(b)) {
            (_, Some(x), Some(y)) => self.define(ty, Expr::Const(ty, op.on_ints(x, y))),
            (Add | Mul, Some(_), None) => self.integer_op(op, b, a),
            (Add | Sub | Or | Xor | ShiftLeft | ShiftRight, _, Some(0)) | (Mul | Div, _, Some(1)) => a,
            (Mul, _, Some(0)) | (Rem, _, Some(1)) => int(0),
            (Div, _, Some(y)) if y.is_power_of_two() => self.integer_op(ShiftRight, a, int(y.ilog2())),
            (Rem, _, Some(y)) if y.is_power_of_two() => self.integer_op(And, a, int(y - 1)),
            (Mul, _, Some(y)) => {
                let (base, addend) = self.split_constant(a);
                self.plus(self.define(ty, Expr::Binary(Mul, base, b)), addend.wrapping_mul(y))
            }
            (Add, _, constant) => {
                let ((left, x), (right, y)) = (self.split_constant(a), self.split_constant(b));
                let sum = if constant.is_some() { left } else { self.define(ty, Expr::Binary(Add, left, right)) };
                self.plus(sum, x.wrapping_add(y))
            }
            _ => self.define(ty, Expr::Binary(op, a, b)),
        }
    }

    fn plus(&self, value: Value, addend: u32) -> Value {
        if addend == 0 {
            return value;
        }
        self.define(Type::Int, Expr::Binary(BinaryOp::Add, value, self.int(addend as usize).1))
    }
}

fn values(words: &[Int<'_>]) -> Vec<Value> {
    words.iter().map(|word| word.1).collect()
}

/// Walks backward, so that every use is seen before its definition.
fn drop_unused(statements: &mut Vec<Statement>, used: &mut [bool]) {
    statements.reverse();
    statements.retain_mut(|statement| {
        if let Statement::If { body, .. } | Statement::For { body, .. } = statement {
            drop_unused(body, used);
        }
        let results = statement.results();
        let needed = results.is_empty() || results.iter().any(|value| used[value.0 as usize]);
        if needed {
            statement.operands().iter().for_each(|value| used[value.0 as usize] = true);
        }
        needed
    });
    statements.reverse();
}
