//! Writes a kernel as WGSL.

use artifact::{ByteSize, Capacity, Dialect, Dot};
use kernels_ir::{BinaryOp, Expr, Statement, Type, UnaryOp, Value, Verified};

use super::memory::Views;

pub(super) fn module(kernel: &Verified, dialect: Dialect, planned: Capacity) -> Result<String, String> {
    if kernel.shared_bytes as usize > Dialect::SHARED_BYTES {
        return Err(format!("it takes {} of shared memory", ByteSize(kernel.shared_bytes.into())));
    }
    let views = Views::new(kernel, dialect, planned);
    let mut writer = Writer { dot: dialect.dot, views, text: String::new(), tables: vec![], rounds: false };
    for (index, &ty) in kernel.vars.iter().enumerate() {
        writer.line(format!("var var{index}: {};", type_name(ty)));
    }
    writer.body(&kernel.body)?;
    let Writer { views, text, tables, rounds, .. } = writer;
    let lookups: String = tables.iter().enumerate().map(|(index, table)| lookup(index, table)).collect();
    Ok(format!(
        "{}{lookups}{}@compute @workgroup_size({})\n\
         fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>) {{\n{text}}}\n",
        views.declarations(),
        if rounds { include_str!("to_half.wgsl") } else { "" },
        kernel.shape.threads,
    ))
}

fn type_name(ty: Type) -> &'static str {
    match ty {
        Type::Int => "u32",
        Type::Float => "f32",
        Type::Bool => "bool",
    }
}

struct Writer<'a> {
    dot: Dot,
    views: Views<'a>,
    text: String,
    /// Those that are looked up in, each of which gets a function.
    tables: Vec<[u8; 16]>,
    /// Whether anything is rounded to an `f16`.
    rounds: bool,
}

impl Writer<'_> {
    fn line(&mut self, line: String) {
        self.text.push_str(&line);
        self.text.push('\n');
    }

    fn body(&mut self, statements: &[Statement]) -> Result<(), String> {
        statements.iter().try_for_each(|statement| self.statement(statement))
    }

    fn statement(&mut self, statement: &Statement) -> Result<(), String> {
        let last_line = match statement {
            Statement::Let(value, expr) => format!("let {value} = {};", self.expr(expr)),
            Statement::Set(var, value) => format!("var{} = {value};", var.0),
            Statement::Load { results, element, address } => self.views.load(results, *element, address),
            Statement::Store { values, element, address } => self.views.store(values, *element, address),
            Statement::If { condition, body } => {
                self.line(format!("if {condition} {{"));
                self.body(body)?;
                "}".into()
            }
            Statement::For { index, start, end, step, body } => {
                self.line(format!("for (var {index} = {start}; {index} < {end}; {index} += {step}u) {{"));
                self.body(body)?;
                "}".into()
            }
            Statement::Barrier => "workgroupBarrier();".into(),
            Statement::Mma { .. } | Statement::Stage { .. } => return Err("it needs tensor cores".into()),
            Statement::Block { op, .. } => return Err(format!("only a CPU has {op:?}")),
        };
        self.line(last_line);
        Ok(())
    }

    fn expr(&mut self, expr: &Expr) -> String {
        match *expr {
            Expr::Const(Type::Int, bits) => format!("{bits}u"),
            // WGSL has no literal for an infinity or a NaN.
            Expr::Const(Type::Float, bits) => format!("bitcast<f32>({bits}u)"),
            Expr::Const(Type::Bool, bits) => (bits != 0).to_string(),
            Expr::Thread => "thread".into(),
            Expr::Workgroup(axis) => format!("group.{}", char::from(b'x' + axis)),
            Expr::Get(var) => format!("var{}", var.0),
            Expr::Unary(op, a) => {
                self.rounds |= op == UnaryOp::FloatToHalf;
                unary(op, a)
            }
            Expr::Binary(op, a, b) => binary(op, a, b),
            Expr::MulAdd(a, b, c) => format!("fma({a}, {b}, {c})"),
            Expr::MulAddHalves(a, b, c) => {
                format!("pack2x16float(fma(unpack2x16float({a}), unpack2x16float({b}), unpack2x16float({c})))")
            }
            Expr::PackHalves(low, high) => format!("pack2x16float(vec2({low}, {high}))"),
            Expr::Select(condition, a, b) => format!("select({b}, {a}, {condition})"),
            Expr::Dot4(unsigned, signed, sum) => format!("{} + {sum}", dot(self.dot, unsigned, signed)),
            Expr::Lookup(table, codes) => {
                let index = self.tables.iter().position(|&known| known == table).unwrap_or_else(|| {
                    self.tables.push(table);
                    self.tables.len() - 1
                });
                format!("look_up{index}({codes})")
            }
            Expr::ShuffleXor(a, mask) => format!("subgroupShuffleXor({a}, {mask}u)"),
        }
    }
}

fn unary(op: UnaryOp, a: Value) -> String {
    match op {
        UnaryOp::Abs => format!("abs({a})"),
        UnaryOp::Sqrt => format!("sqrt({a})"),
        UnaryOp::Exp => format!("exp({a})"),
        UnaryOp::Log => format!("log({a})"),
        UnaryOp::Sin | UnaryOp::Cos => unreachable!("GPU templates do not use {op:?}"),
        UnaryOp::IntToFloat => format!("f32(bitcast<i32>({a}))"),
        UnaryOp::Round => format!("bitcast<u32>(i32(round({a})))"),
        UnaryOp::HalfToFloat => format!("unpack2x16float({a}).x"),
        UnaryOp::FloatToHalf => format!("to_half({a})"),
        UnaryOp::BitsToFloat => format!("bitcast<f32>({a})"),
        UnaryOp::FloatToBits => format!("bitcast<u32>({a})"),
    }
}

fn binary(op: BinaryOp, a: Value, b: Value) -> String {
    let sign = match op {
        BinaryOp::Min => return format!("min({a}, {b})"),
        BinaryOp::Max => return format!("max({a}, {b})"),
        BinaryOp::ShiftRightSigned => return format!("bitcast<u32>(bitcast<i32>({a}) >> {b})"),
        BinaryOp::Add => "+",
        BinaryOp::Sub => "-",
        BinaryOp::Mul => "*",
        BinaryOp::Div => "/",
        BinaryOp::Less => "<",
        BinaryOp::Equal => "==",
        BinaryOp::Rem => "%",
        BinaryOp::And => "&",
        BinaryOp::Or => "|",
        BinaryOp::Xor => "^",
        BinaryOp::ShiftLeft => "<<",
        BinaryOp::ShiftRight => ">>",
    };
    format!("{a} {sign} {b}")
}

fn dot(instruction: Dot, unsigned: Value, signed: Value) -> String {
    match instruction {
        // See `mix_signs`. The signed operand comes first.
        Dot::Mixed => format!("dot4U8Packed({signed}, {unsigned})"),
        // Flipping a byte's top bit takes 128 from it. The rows that meet one activation share the second product.
        Dot::Signed => format!(
            "bitcast<u32>(dot4I8Packed({unsigned} ^ 0x80808080u, {signed}) - dot4I8Packed(0x80808080u, {signed}))"
        ),
        Dot::None => {
            let term = |byte: u32| {
                let (up, down) = (24 - 8 * byte, 8 * byte);
                format!("(({unsigned} >> {down}u) & 255u) * bitcast<u32>(bitcast<i32>({signed} << {up}u) >> 24u)")
            };
            [0, 1, 2, 3].map(term).join(" + ")
        }
    }
}

/// Vulkan has no instruction that permutes bytes. So each bit of the codes halves the table, in all four bytes at once.
fn lookup(index: usize, table: &[u8; 16]) -> String {
    let mut text = format!("fn look_up{index}(codes: u32) -> u32 {{\n");
    let mut entries: Vec<String> = table.iter().map(|&entry| format!("{}u", u32::from(entry) * 0x0101_0101)).collect();
    for bit in 0..4 {
        text += &format!("let mask{bit} = ((codes >> {bit}u) & 0x01010101u) * 255u;\n");
        let choose = |pair: &[String]| format!("(({} & ~mask{bit}) | ({} & mask{bit}))", pair[0], pair[1]);
        entries = entries.chunks(2).map(choose).collect();
    }
    text + &format!("return {};\n}}\n", entries[0])
}
