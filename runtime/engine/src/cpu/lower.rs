//! Translates a routine's statements into Cranelift's IR.

use std::cell::RefCell;

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, I8, I16, I32, I64};
use cranelift_codegen::ir::{self, AbiParam, InstBuilder, MemFlagsData, Signature};
use cranelift_frontend::{FunctionBuilder, Variable};
use kernels_ir::{Address, BinaryOp, BlockOp, Element, Expr, Extent, Kernel, Memory, Statement, Type, UnaryOp, Value};

use super::machine::{Emitter, Machine, Operands, grids};
use super::{Isa, blocks};

struct Lowering<'a, 'f> {
    b: RefCell<FunctionBuilder<'f>>,
    kernel: &'a Kernel,
    isa: Isa,
    params: Vec<ir::Value>,
    shared: ir::Value,
    workgroup: [ir::Value; 3],
    /// Indexed by [`Value`].
    values: Vec<Option<Known>>,
    vars: Vec<Variable>,
}

#[derive(Clone, Copy)]
enum Known {
    /// Made anew at each use, so that it holds no register.
    Constant(u32),
    Computed(ir::Value),
}

/// Fills in the function for a verified kernel with one thread. Its signature is that of `routines::Entry`.
pub(super) fn routine<'f>(
    mut b: FunctionBuilder<'f>,
    kernel: &Kernel,
    isa: Isa,
) -> Result<FunctionBuilder<'f>, String> {
    b.func.signature.params = [I64, I64, I32, I32, I32].map(AbiParam::new).to_vec();
    let entry = b.create_block();
    b.append_block_params_for_function_params(entry);
    b.switch_to_block(entry);
    let [args, shared, x, y, z] = std::array::from_fn(|index| b.block_params(entry)[index]);
    let params = (0..kernel.params.len() as i32).map(|i| b.ins().load(I64, MemFlagsData::trusted(), args, 8 * i));
    let params = params.collect();
    let vars = kernel.vars.iter().map(|&ty| b.declare_var(machine_type(ty))).collect();
    let (b, values) = (RefCell::new(b), vec![None; kernel.values.len()]);
    let mut lowering = Lowering { b, kernel, isa, params, shared, workgroup: [x, y, z], values, vars };
    lowering.body(&kernel.body)?;
    let mut b = lowering.b.into_inner();
    b.ins().return_(&[]);
    b.seal_all_blocks();
    Ok(b)
}

fn machine_type(ty: Type) -> ir::Type {
    match ty {
        Type::Int => I32,
        Type::Float => F32,
        Type::Bool => I8,
    }
}

impl Lowering<'_, '_> {
    fn known(&self, value: Value) -> Known {
        self.values[value.0 as usize].expect("the verifier saw every value defined before its use")
    }

    fn get(&mut self, value: Value) -> ir::Value {
        match (self.known(value), self.kernel.type_of(value)) {
            (Known::Computed(computed), _) => computed,
            (Known::Constant(bits), Type::Float) => self.b.get_mut().ins().f32const(f32::from_bits(bits)),
            (Known::Constant(bits), ty) => self.b.get_mut().ins().iconst(machine_type(ty), i64::from(bits)),
        }
    }

    fn address(&mut self, address: &Address) -> ir::Value {
        let (mut base, extent) = match address.memory {
            Memory::Param(index) => (self.params[index as usize], Some(self.kernel.params[index as usize].extent)),
            Memory::Shared => (self.shared, None),
        };
        let (mut offset, b) = (self.get(address.offset), self.b.get_mut());
        if let Some(Extent::Items { count, item_bytes }) = extent {
            let [last, size] = [count.saturating_sub(1), item_bytes.max(1)].map(|n| b.ins().iconst(I32, i64::from(n)));
            let item = b.ins().udiv(offset, size);
            // A hint may point past the last.
            let item = b.ins().umin(item, last);
            let (start, item) = (b.ins().imul(item, size), b.ins().uextend(I64, item));
            let word = b.ins().iconst(I64, 8);
            let entry = b.ins().imul(item, word);
            let entry = b.ins().iadd(base, entry);
            (base, offset) = (b.ins().load(I64, MemFlagsData::trusted(), entry, 0), b.ins().isub(offset, start));
        }
        let offset = b.ins().uextend(I64, offset);
        let sum = b.ins().iadd(base, offset);
        if address.displacement == 0 { sum } else { b.ins().iadd_imm_s(sum, i64::from(address.displacement)) }
    }

    fn body(&mut self, statements: &[Statement]) -> Result<(), String> {
        statements.iter().try_for_each(|statement| self.statement(statement))
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), String> {
        let flags = MemFlagsData::trusted();
        match statement {
            Statement::Let(value, expr) => self.values[value.0 as usize] = Some(self.expr(expr)),
            Statement::Set(var, value) => {
                let value = self.get(*value);
                self.b.get_mut().def_var(self.vars[var.0 as usize], value);
            }
            Statement::Load { results, element, address } => {
                let (at, b) = (self.address(address), self.b.get_mut());
                for (&result, offset) in results.iter().zip((0..).step_by(4)) {
                    self.values[result.0 as usize] = Some(Known::Computed(match element {
                        Element::Byte => b.ins().uload8(I32, flags, at, 0),
                        Element::Half => b.ins().uload16(I32, flags, at, 0),
                        Element::Word => b.ins().load(machine_type(self.kernel.type_of(result)), flags, at, offset),
                    }));
                }
            }
            Statement::Store { values, element, address } => {
                let at = self.address(address);
                for (&value, offset) in values.iter().zip((0..).step_by(4)) {
                    let (value, b) = (self.get(value), self.b.get_mut());
                    match element {
                        Element::Byte => b.ins().istore8(flags, value, at, 0),
                        Element::Half => b.ins().istore16(flags, value, at, 0),
                        Element::Word => b.ins().store(flags, value, at, offset),
                    };
                }
            }
            Statement::If { condition, body } => {
                let (condition, b) = (self.get(*condition), self.b.get_mut());
                let (then, after) = (b.create_block(), b.create_block());
                b.ins().brif(condition, then, &[], after, &[]);
                b.switch_to_block(then);
                self.body(body)?;
                self.b.get_mut().ins().jump(after, &[]);
                self.b.get_mut().switch_to_block(after);
            }
            Statement::For { index, start, end, step, body } => {
                let (start, end, b) = (self.get(*start), self.get(*end), self.b.get_mut());
                let (head, after) = (b.create_block(), b.create_block());
                let counter = b.append_block_param(head, I32);
                let enter = |b: &mut FunctionBuilder<'_>, counter: ir::Value| {
                    let more = b.ins().icmp(IntCC::UnsignedLessThan, counter, end);
                    b.ins().brif(more, head, &[counter.into()], after, &[]);
                };
                enter(b, start);
                b.switch_to_block(head);
                self.values[index.0 as usize] = Some(Known::Computed(counter));
                self.body(body)?;
                let b = self.b.get_mut();
                let next = b.ins().iadd_imm_u(counter, i64::from(*step));
                enter(b, next);
                b.switch_to_block(after);
            }
            Statement::Barrier => {}
            Statement::Mma { .. } | Statement::Stage { .. } => {
                unreachable!("the verifier allows them only in subgroups")
            }
            Statement::Block { op, addresses, counts } => self.block(*op, addresses, counts)?,
        }
        Ok(())
    }

    fn block(&mut self, op: BlockOp, addresses: &[Address], counts: &[Value]) -> Result<(), String> {
        let book = op.coding().and_then(|coding| coding.codebook());
        let is_uncut = matches!(op, BlockOp::ColumnProduct(coding) if !coding.has_columns());
        if is_uncut || op.coding().is_some_and(|coding| !coding.is_valid()) {
            return Err("its weights have no valid layout; compile the model again".to_owned());
        }
        let addresses: Vec<ir::Value> = addresses.iter().map(|address| self.address(address)).collect();
        let m = Emitter::new(&self.b);
        let mut operands = Operands::filled(m.int(0), m.int(0));
        for (pointer, address) in operands.pointers.iter_mut().zip(addresses) {
            *pointer = m.word(address);
        }
        for (count, &value) in operands.counts.iter_mut().zip(counts) {
            *count = match self.known(value) {
                Known::Constant(number) => m.int(number as usize),
                Known::Computed(computed) => m.word(self.b.borrow_mut().ins().uextend(I64, computed)),
            };
        }
        if let Some(book) = book {
            operands.pointers[3] = m.int(grids::table(book).as_ptr().expose_provenance());
        }
        blocks::describe_codes(m, op, &mut operands);
        match self.isa {
            Isa::Portable => blocks::run(m, op, &operands),
            isa => m.call(super::native::entry(isa, op)? as usize, &operands),
        }
        Ok(())
    }

    fn expr(&mut self, expr: &Expr) -> Known {
        let operands: Vec<ir::Value> = expr.operands().into_iter().map(|value| self.get(value)).collect();
        let b = self.b.get_mut();
        Known::Computed(match *expr {
            Expr::Const(_, bits) => return Known::Constant(bits),
            Expr::Thread => return Known::Constant(0),
            Expr::Workgroup(axis) => self.workgroup[usize::from(axis)],
            Expr::Get(var) => b.use_var(self.vars[var.0 as usize]),
            Expr::Unary(op, _) => unary(b, op, operands[0]),
            Expr::Binary(op, a, _) => binary(b, op, self.kernel.type_of(a) == Type::Float, operands[0], operands[1]),
            Expr::MulAdd(..) => {
                let product = b.ins().fmul(operands[0], operands[1]);
                b.ins().fadd(product, operands[2])
            }
            Expr::Select(..) => b.ins().select(operands[0], operands[1], operands[2]),
            Expr::Dot4(..) => (0..4).fold(operands[2], |sum, index| {
                let [unsigned, signed] = [0, 1].map(|side| b.ins().ishl_imm_u(operands[side], 24 - 8 * index));
                let (unsigned, signed) = (b.ins().ushr_imm_u(unsigned, 24), b.ins().sshr_imm_u(signed, 24));
                let product = b.ins().imul(unsigned, signed);
                b.ins().iadd(sum, product)
            }),
            Expr::Lookup(table, _) => Emitter::new(&self.b).look_up_word(table, operands[0]),
            Expr::ShuffleXor(..) => operands[0],
            Expr::MulAddHalves(..) | Expr::PackHalves(..) => unreachable!("the verifier allows them only in subgroups"),
        })
    }
}

fn binary(b: &mut FunctionBuilder<'_>, op: BinaryOp, float: bool, x: ir::Value, y: ir::Value) -> ir::Value {
    let i = b.ins();
    match op {
        BinaryOp::Add if float => i.fadd(x, y),
        BinaryOp::Sub if float => i.fsub(x, y),
        BinaryOp::Mul if float => i.fmul(x, y),
        BinaryOp::Div if float => i.fdiv(x, y),
        BinaryOp::Min if float => i.fmin(x, y),
        BinaryOp::Max if float => i.fmax(x, y),
        BinaryOp::Less if float => i.fcmp(FloatCC::LessThan, x, y),
        BinaryOp::Add => i.iadd(x, y),
        BinaryOp::Sub => i.isub(x, y),
        BinaryOp::Mul => i.imul(x, y),
        BinaryOp::Div => i.udiv(x, y),
        BinaryOp::Min => i.umin(x, y),
        BinaryOp::Max => i.umax(x, y),
        BinaryOp::Less => i.icmp(IntCC::UnsignedLessThan, x, y),
        BinaryOp::Equal => i.icmp(IntCC::Equal, x, y),
        BinaryOp::Rem => i.urem(x, y),
        BinaryOp::And => i.band(x, y),
        BinaryOp::Or => i.bor(x, y),
        BinaryOp::Xor => i.bxor(x, y),
        BinaryOp::ShiftLeft => i.ishl(x, y),
        BinaryOp::ShiftRight => i.ushr(x, y),
        BinaryOp::ShiftRightSigned => i.sshr(x, y),
    }
}

fn unary(b: &mut FunctionBuilder<'_>, op: UnaryOp, x: ir::Value) -> ir::Value {
    extern "C" fn exp(x: f32) -> f32 {
        x.exp()
    }
    extern "C" fn log(x: f32) -> f32 {
        x.ln()
    }
    extern "C" fn sin(x: f32) -> f32 {
        x.sin()
    }
    extern "C" fn cos(x: f32) -> f32 {
        x.cos()
    }
    extern "C" fn round(x: f32) -> f32 {
        x.round_ties_even()
    }
    match op {
        UnaryOp::Abs => b.ins().fabs(x),
        UnaryOp::Sqrt => b.ins().sqrt(x),
        UnaryOp::Exp => call(b, exp, x),
        UnaryOp::Log => call(b, log, x),
        UnaryOp::Sin => call(b, sin, x),
        UnaryOp::Cos => call(b, cos, x),
        UnaryOp::IntToFloat => b.ins().fcvt_from_sint(F32, x),
        UnaryOp::Round => {
            let whole = call(b, round, x);
            b.ins().fcvt_to_sint_sat(I32, whole)
        }
        UnaryOp::HalfToFloat => half_to_float(b, x),
        UnaryOp::FloatToHalf => float_to_half(b, x),
        UnaryOp::BitsToFloat => b.ins().bitcast(F32, MemFlagsData::new(), x),
        UnaryOp::FloatToBits => b.ins().bitcast(I32, MemFlagsData::new(), x),
    }
}

fn call(b: &mut FunctionBuilder<'_>, function: extern "C" fn(f32) -> f32, x: ir::Value) -> ir::Value {
    let float = vec![AbiParam::new(F32)];
    let signature = Signature { params: float.clone(), returns: float, call_conv: b.func.signature.call_conv };
    let (signature, callee) = (b.import_signature(signature), b.ins().iconst(I64, function as usize as i64));
    let call = b.ins().call_indirect(signature, callee, &[x]);
    b.inst_results(call)[0]
}

/// The difference between the exponent biases of f32 and f16, at its place in an f32.
const REBIAS: i64 = (127 - 15) << 23;

/// `then` if `x` is below `limit`, else `otherwise`.
fn if_below(b: &mut FunctionBuilder<'_>, x: ir::Value, limit: i64, [then, otherwise]: [ir::Value; 2]) -> ir::Value {
    let below = b.ins().icmp_imm_u(IntCC::UnsignedLessThan, x, limit);
    b.ins().select(below, then, otherwise)
}

fn half_to_float(b: &mut FunctionBuilder<'_>, half: ir::Value) -> ir::Value {
    let magnitude = b.ins().band_imm_u(half, 0x7fff);
    let shifted = b.ins().ishl_imm_u(magnitude, 13);
    let (normal, special) = (b.ins().iadd_imm_u(shifted, REBIAS), b.ins().bor_imm_u(shifted, 0x7f80_0000));
    // A subnormal counts units of 2^-24.
    let (units, unit) = (b.ins().fcvt_from_sint(F32, magnitude), b.ins().f32const(1.0 / 16_777_216.0));
    let subnormal = b.ins().fmul(units, unit);
    let subnormal = unary(b, UnaryOp::FloatToBits, subnormal);
    let finite = if_below(b, magnitude, 0x400, [subnormal, normal]);
    let bits = if_below(b, magnitude, 0x7c00, [finite, special]);
    let sign = b.ins().band_imm_u(half, 0x8000);
    let sign = b.ins().ishl_imm_u(sign, 16);
    let bits = b.ins().bor(bits, sign);
    unary(b, UnaryOp::BitsToFloat, bits)
}

fn float_to_half(b: &mut FunctionBuilder<'_>, x: ir::Value) -> ir::Value {
    let bits = unary(b, UnaryOp::FloatToBits, x);
    let magnitude = b.ins().band_imm_u(bits, 0x7fff_ffff);
    // Just under half a unit, plus the last bit kept, rounds ties to even.
    let kept = b.ins().ushr_imm_u(magnitude, 13);
    let odd = b.ins().band_imm_u(kept, 1);
    let rounded = b.ins().iadd(magnitude, odd);
    let rounded = b.ins().iadd_imm_s(rounded, 0xfff - REBIAS);
    let (normal, infinity) = (b.ins().ushr_imm_u(rounded, 13), b.ins().iconst(I32, 0x7c00));
    let normal = b.ins().umin(normal, infinity);
    // Floats from 0.5 to 1 are 2^-24 apart, as subnormals are, so the addition does the rounding.
    let (absolute, one_half) = (b.ins().fabs(x), b.ins().f32const(0.5));
    let sum = b.ins().fadd(absolute, one_half);
    let sum = unary(b, UnaryOp::FloatToBits, sum);
    let subnormal = b.ins().ireduce(I16, sum);
    let subnormal = b.ins().uextend(I32, subnormal);
    let number = if_below(b, magnitude, REBIAS + (1 << 23), [subnormal, normal]);
    let nan = b.ins().iconst(I32, 0x7e00);
    let half = if_below(b, magnitude, 0x7f80_0001, [number, nan]);
    let sign = b.ins().ushr_imm_u(bits, 16);
    let sign = b.ins().band_imm_u(sign, 0x8000);
    b.ins().bor(half, sign)
}
