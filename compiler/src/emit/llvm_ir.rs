//! Writes a kernel as LLVM IR text for the NVPTX back end.
//!
//! Instructions without a stable intrinsic across LLVM versions are inline assembly.

mod tensor;

use kernels_ir::{Address, BinaryOp, Element, Expr, Kernel, Memory, Statement, Type, UnaryOp, Value, Verified};

const PRELUDE: &str = r#"target triple = "nvptx64-nvidia-cuda"
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.y()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.z()
declare float @llvm.nvvm.shfl.sync.bfly.f32(i32, float, i32, i32)
declare float @llvm.fma.f32(float, float, float)
declare float @llvm.fabs.f32(float)
declare float @llvm.minnum.f32(float, float)
declare float @llvm.maxnum.f32(float, float)
declare i32 @llvm.umin.i32(i32, i32)
declare i32 @llvm.umax.i32(i32, i32)
attributes #0 = { nounwind readnone willreturn }
attributes #1 = { convergent nounwind }
!0 = !{}
"#;

pub(super) fn module(kernel: &Verified, capability: u32) -> String {
    let (constants, staging_wait) = (vec![None; kernel.values.len()], tensor::staging_wait(kernel, capability));
    let mut writer = Writer { kernel, text: PRELUDE.to_owned(), constants, temporaries: 0, capability, staging_wait };
    let (name, threads) = (&kernel.name, kernel.shape.threads);
    writer
        .line(format!("@shared = internal addrspace(3) global [{} x i8] undef, align 64", kernel.shared_bytes.max(1)));
    // The bound keeps a large workgroup's registers within what can be launched. Given one for a small workgroup,
    // `ptxas` would spill to fit in one more. Any 256 threads can be launched.
    if threads > 256 {
        writer.line(format!("!nvvm.annotations = !{{!1}}\n!1 = !{{ptr @{name}, !\"maxntidx\", i32 {threads}}}"));
    }
    let params: Vec<_> = (0..kernel.params.len()).map(|index| format!("ptr addrspace(1) noalias %p{index}")).collect();
    writer.line(format!("define ptx_kernel void @{name}({}) #1 {{\nentry:", params.join(", ")));
    for (index, &ty) in kernel.vars.iter().enumerate() {
        writer.line(format!("%var{index} = alloca {}", type_name(ty)));
    }
    writer.body(&kernel.body);
    writer.line("ret void\n}".into());
    writer.text
}

fn type_name(ty: Type) -> &'static str {
    match ty {
        Type::Int => "i32",
        Type::Float => "float",
        Type::Bool => "i1",
    }
}

/// LLVM spells a float as the double of the same value.
fn float(number: f32) -> String {
    format!("0x{:016X}", f64::from(number).to_bits())
}

struct Writer<'a> {
    kernel: &'a Kernel,
    text: String,
    /// The spelling of each value that is not a register of its own name.
    constants: Vec<Option<String>>,
    temporaries: usize,
    capability: u32,
    staging_wait: &'static str,
}

impl Writer<'_> {
    fn line(&mut self, line: String) {
        self.text.push_str(&line);
        self.text.push('\n');
    }

    fn fresh(&mut self, prefix: &str) -> String {
        self.temporaries += 1;
        format!("{prefix}{}", self.temporaries)
    }

    /// Emits an instruction, and gives the name of its result.
    fn temporary(&mut self, instruction: String) -> String {
        let name = self.fresh("%t");
        self.line(format!("{name} = {instruction}"));
        name
    }

    fn name(&self, value: Value) -> String {
        self.constants[value.0 as usize].clone().unwrap_or_else(|| format!("%{value}"))
    }

    fn typed(&self, value: Value) -> String {
        format!("{} {}", type_name(self.kernel.type_of(value)), self.name(value))
    }

    fn typed_list(&self, values: &[Value]) -> String {
        values.iter().map(|&value| self.typed(value)).collect::<Vec<_>>().join(", ")
    }

    fn body(&mut self, statements: &[Statement]) {
        statements.iter().for_each(|statement| self.statement(statement));
    }

    fn statement(&mut self, statement: &Statement) {
        match statement {
            &Statement::Let(value, Expr::Const(ty, bits)) => {
                let spelling = if ty == Type::Float { float(f32::from_bits(bits)) } else { (bits as i32).to_string() };
                self.constants[value.0 as usize] = Some(spelling);
            }
            Statement::Let(value, expr) => {
                let instruction = self.expr(expr, self.kernel.type_of(*value));
                self.line(format!("%{value} = {instruction}"));
            }
            Statement::Set(var, value) => self.line(format!("store {}, ptr %{var}", self.typed(*value))),
            Statement::Load { results, element, address } => self.load(results, *element, address),
            Statement::Store { values, element, address } => self.store(values, *element, address),
            Statement::If { condition, body } => {
                let label = self.fresh("if");
                self.line(format!("br {}, label %{label}, label %{label}.end\n{label}:", self.typed(*condition)));
                self.body(body);
                self.line(format!("br label %{label}.end\n{label}.end:"));
            }
            Statement::For { index, start, end, step, body } => {
                let (label, start, end) = (self.fresh("for"), self.name(*start), self.name(*end));
                self.line(format!("br label %{label}.start\n{label}.start:"));
                let any = self.temporary(format!("icmp ult i32 {start}, {end}"));
                self.line(format!("br i1 {any}, label %{label}, label %{label}.end\n{label}:"));
                self.line(format!("%{index} = phi i32 [{start}, %{label}.start], [%{index}.next, %{label}.next]"));
                self.body(body);
                self.line(format!(
                    "br label %{label}.next\n{label}.next:\n%{index}.next = add nuw i32 %{index}, {step}"
                ));
                let more = self.temporary(format!("icmp ult i32 %{index}.next, {end}"));
                self.line(format!("br i1 {more}, label %{label}, label %{label}.end\n{label}.end:"));
            }
            Statement::Barrier => {
                let wait = self.staging_wait;
                self.line(format!(r#"call void asm sideeffect "{wait}bar.sync 0;", "~{{memory}}"() #1"#));
            }
            Statement::Mma { results, a, b, starts } => self.mma(results, a, b, starts),
            Statement::Stage { from, to } => self.stage(from, to),
            Statement::Block { op, .. } => unreachable!("GPU templates do not use {op:?}"),
        }
    }

    /// The typed pointer to an address.
    fn pointer(&mut self, address: &Address) -> String {
        let (ty, base, offset) = match address.memory {
            Memory::Shared => ("ptr addrspace(3)", "@shared".to_owned(), self.typed(address.offset)),
            Memory::Param(index) => {
                let wide = self.temporary(format!("zext {} to i64", self.typed(address.offset)));
                ("ptr addrspace(1)", format!("%p{index}"), format!("i64 {wide}"))
            }
        };
        let near = self.temporary(format!("getelementptr i8, {ty} {base}, {offset}"));
        format!("{ty} {}", self.temporary(format!("getelementptr i8, {ty} {near}, i64 {}", address.displacement)))
    }

    fn memory_type(&self, values: &[Value], element: Element) -> String {
        match (element, values.len(), type_name(self.kernel.type_of(values[0]))) {
            (Element::Byte, ..) => "i8".into(),
            (Element::Half, ..) => "i16".into(),
            (Element::Word, 1, word) => word.into(),
            (Element::Word, count, word) => format!("<{count} x {word}>"),
        }
    }

    /// This sends loads of read-only parameters through the texture cache, which is Pascal's only L1.
    fn invariant(&self, address: &Address) -> &'static str {
        let read_only = matches!(address.memory, Memory::Param(index) if !self.kernel.params[index as usize].written);
        if read_only { ", !invariant.load !0" } else { "" }
    }

    fn load(&mut self, results: &[Value], element: Element, address: &Address) {
        let (ty, pointer) = (self.memory_type(results, element), self.pointer(address));
        let invariant = self.invariant(address);
        let loaded =
            self.temporary(format!("load {ty}, {pointer}, align {}{invariant}", element.bytes() * results.len()));
        for (index, result) in results.iter().enumerate() {
            self.line(match (element, results.len()) {
                (Element::Word, 1) => format!("%{result} = bitcast {ty} {loaded} to {ty}"),
                (Element::Word, _) => format!("%{result} = extractelement {ty} {loaded}, i32 {index}"),
                _ => format!("%{result} = zext {ty} {loaded} to i32"),
            });
        }
    }

    fn store(&mut self, values: &[Value], element: Element, address: &Address) {
        let (ty, pointer) = (self.memory_type(values, element), self.pointer(address));
        let stored = match (element, values) {
            (Element::Word, &[value]) => self.name(value),
            (Element::Word, _) => values.iter().enumerate().fold("poison".to_owned(), |vector, (index, &value)| {
                self.temporary(format!("insertelement {ty} {vector}, {}, i32 {index}", self.typed(value)))
            }),
            // Given the register of a float for a narrow store, `ptxas` converts the number and does not cut its bits.
            // LLVM would pass that register on, so the cut is spelled out.
            _ => {
                let half = self.temporary(assembly("i16", "cvt.u16.u32 $0, $1;", "=h,r", &self.typed(values[0])));
                if element == Element::Half { half } else { self.temporary(format!("trunc i16 {half} to i8")) }
            }
        };
        self.line(format!("store {ty} {stored}, {pointer}, align {}", element.bytes() * values.len()));
    }

    fn expr(&mut self, expr: &Expr, ty: Type) -> String {
        let operands = self.typed_list(&expr.operands());
        match *expr {
            Expr::Const(..) => unreachable!("constants are spelled where they are used"),
            Expr::Thread => "call i32 @llvm.nvvm.read.ptx.sreg.tid.x()".into(),
            Expr::Workgroup(axis) => format!("call i32 @llvm.nvvm.read.ptx.sreg.ctaid.{}()", char::from(b'x' + axis)),
            Expr::Get(var) => format!("load {}, ptr %{var}", type_name(ty)),
            Expr::Unary(op, _) => self.unary(op, &operands),
            Expr::Binary(op, a, b) => binary(op, self.kernel.type_of(a), &self.name(a), &self.name(b)),
            Expr::MulAdd(..) => format!("call float @llvm.fma.f32({operands})"),
            Expr::Select(..) => format!("select {operands}"),
            Expr::Dot4(..) => assembly("i32", "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", &operands),
            Expr::MulAddHalves(..) => assembly("i32", "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", &operands),
            Expr::PackHalves(..) => {
                let both = "{ .reg .f16 a, b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a, b}; }";
                assembly(
                    "i32",
                    if self.capability < tensor::AMPERE { both } else { "cvt.rn.f16x2.f32 $0, $2, $1;" },
                    "=r,f,f",
                    &operands,
                )
            }
            Expr::Lookup(table, codes) => self.lookup(table, &self.name(codes)),
            Expr::ShuffleXor(_, mask) => {
                format!("call float @llvm.nvvm.shfl.sync.bfly.f32(i32 -1, {operands}, i32 {mask}, i32 31)")
            }
        }
    }

    fn unary(&mut self, op: UnaryOp, operand: &str) -> String {
        match op {
            UnaryOp::Abs => format!("call float @llvm.fabs.f32({operand})"),
            UnaryOp::Sqrt => assembly("float", "sqrt.approx.f32 $0, $1;", "=f,f", operand),
            UnaryOp::Exp => {
                let scaled = self.temporary(format!("fmul {operand}, {}", float(std::f32::consts::LOG2_E)));
                assembly("float", "ex2.approx.ftz.f32 $0, $1;", "=f,f", &format!("float {scaled}"))
            }
            UnaryOp::Log => {
                let binary = self.temporary(assembly("float", "lg2.approx.f32 $0, $1;", "=f,f", operand));
                format!("fmul float {binary}, {}", float(std::f32::consts::LN_2))
            }
            UnaryOp::Sin | UnaryOp::Cos => unreachable!("GPU templates do not use {op:?}"),
            UnaryOp::IntToFloat => format!("sitofp {operand} to float"),
            UnaryOp::Round => assembly("i32", "cvt.rni.s32.f32 $0, $1;", "=r,f", operand),
            UnaryOp::HalfToFloat => {
                let bits = self.temporary(format!("trunc {operand} to i16"));
                format!("fpext half {} to float", self.temporary(format!("bitcast i16 {bits} to half")))
            }
            UnaryOp::FloatToHalf => {
                let half = self.temporary(format!("fptrunc {operand} to half"));
                format!("zext i16 {} to i32", self.temporary(format!("bitcast half {half} to i16")))
            }
            UnaryOp::BitsToFloat => format!("bitcast {operand} to float"),
            UnaryOp::FloatToBits => format!("bitcast {operand} to i32"),
        }
    }

    /// `prmt` picks from eight bytes by the nibbles of a selector, so it takes one for each half of the table, and a
    /// third to choose between them.
    fn lookup(&mut self, table: [u8; 16], codes: &str) -> String {
        let permute = |a: &str, b: &str, selector: &str| {
            assembly("i32", "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", &format!("i32 {a}, i32 {b}, i32 {selector}"))
        };
        let words: Vec<String> = table.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word).to_string()).collect();
        let shifted = self.temporary(format!("lshr i32 {codes}, 4"));
        let paired = self.temporary(format!("or i32 {codes}, {shifted}"));
        let nibbles = self.temporary(permute(&paired, "0", "u0x4420"));
        let within = self.temporary(format!("and i32 {nibbles}, u0x7777"));
        let [low, high] = [0, 2].map(|first| self.temporary(permute(&words[first], &words[first + 1], &within)));
        let top_bits = self.temporary(format!("lshr i32 {nibbles}, 1"));
        let halves = self.temporary(format!("and i32 {top_bits}, u0x4444"));
        permute(&low, &high, &self.temporary(format!("or i32 {halves}, u0x3210")))
    }
}

/// A call of an instruction that has no effect but its result.
fn assembly(result: &str, instruction: &str, constraints: &str, operands: &str) -> String {
    format!(r#"call {result} asm "{instruction}", "{constraints}"({operands}) #0"#)
}

fn binary(op: BinaryOp, operands: Type, a: &str, b: &str) -> String {
    let ty = type_name(operands);
    let instruction = match (op, operands == Type::Float) {
        (BinaryOp::Div, true) => {
            return assembly(ty, "div.approx.f32 $0, $1, $2;", "=f,f,f", &format!("{ty} {a}, {ty} {b}"));
        }
        (BinaryOp::Min, true) => "@llvm.minnum.f32",
        (BinaryOp::Max, true) => "@llvm.maxnum.f32",
        (BinaryOp::Min, false) => "@llvm.umin.i32",
        (BinaryOp::Max, false) => "@llvm.umax.i32",
        (BinaryOp::Add, true) => "fadd",
        (BinaryOp::Sub, true) => "fsub",
        (BinaryOp::Mul, true) => "fmul",
        (BinaryOp::Less, true) => "fcmp olt",
        (BinaryOp::Add, false) => "add",
        (BinaryOp::Sub, false) => "sub",
        (BinaryOp::Mul, false) => "mul",
        (BinaryOp::Div, false) => "udiv",
        (BinaryOp::Less, false) => "icmp ult",
        (BinaryOp::Equal, _) => "icmp eq",
        (BinaryOp::Rem, _) => "urem",
        (BinaryOp::And, _) => "and",
        (BinaryOp::Or, _) => "or",
        (BinaryOp::Xor, _) => "xor",
        (BinaryOp::ShiftLeft, _) => "shl",
        (BinaryOp::ShiftRight, _) => "lshr",
        (BinaryOp::ShiftRightSigned, _) => "ashr",
    };
    if instruction.starts_with('@') {
        format!("call {ty} {instruction}({ty} {a}, {ty} {b})")
    } else {
        format!("{instruction} {ty} {a}, {b}")
    }
}
