//! Writes the statements that feed and use tensor cores. Turing builds them from smaller instructions.

use kernels_ir::{Address, Kernel, Statement, Type, Value};

use super::{Writer, type_name};

/// The first with `cp.async`, and with the shapes that the IR has.
pub(super) const AMPERE: u32 = 80;

fn stages(statements: &[Statement]) -> bool {
    statements.iter().any(|statement| match statement {
        Statement::If { body, .. } | Statement::For { body, .. } => stages(body),
        other => matches!(other, Statement::Stage { .. }),
    })
}

/// What each barrier of this kernel begins with.
pub(super) fn staging_wait(kernel: &Kernel, capability: u32) -> &'static str {
    if capability >= AMPERE && stages(&kernel.body) { "cp.async.wait_all; " } else { "" }
}

impl Writer<'_> {
    pub(super) fn stage(&mut self, from: &Address, to: &Address) {
        let (source, target) = (self.pointer(from), self.pointer(to));
        if self.capability < AMPERE {
            let words = self.temporary(format!("load <4 x i32>, {source}, align 16{}", self.invariant(from)));
            return self.line(format!("store <4 x i32> {words}, {target}, align 16"));
        }
        let (copy, target) =
            ("cp.async.cg.shared.global [$0], [$1], 16;", self.temporary(format!("ptrtoint {target} to i32")));
        self.line(format!(r#"call void asm sideeffect "{copy}", "r,l,~{{memory}}"(i32 {target}, {source})"#));
    }

    pub(super) fn mma(&mut self, results: &[Value; 4], a: &[Value], b: &[Value], starts: &[Value; 4]) {
        let ty = self.kernel.type_of(results[0]);
        let mut sums: Vec<String> = starts.iter().map(|&start| self.name(start)).collect();
        let words = if self.capability < AMPERE { 1 } else { b.len() };
        for (a, b) in a.chunks(2 * words).zip(b.chunks(words)) {
            sums = if self.capability < AMPERE && ty == Type::Int {
                a.chunks(1).zip(sums.chunks(2)).flat_map(|(a, sums)| self.instruction(ty, a, b, sums)).collect()
            } else {
                self.instruction(ty, a, b, &sums)
            };
        }
        for (result, sum) in results.iter().zip(sums) {
            self.constants[result.0 as usize] = Some(sum);
        }
    }

    /// One `mma`, whose shape follows from its operands. Gives the names of the new sums.
    fn instruction(&mut self, ty: Type, a: &[Value], b: &[Value], sums: &[String]) -> Vec<String> {
        let (types, word_depth, sum) = match (ty, self.kernel.type_of(a[0])) {
            (_, Type::Float) => ("f32.tf32.tf32.f32", 4, "f"),
            (Type::Float, _) => ("f32.f16.f16.f32", 8, "f"),
            _ => ("s32.s8.s8.s32", 16, "r"),
        };
        let mut numbers = (0..).map(|number| format!("${number}"));
        let lists = [sums.len(), a.len(), b.len(), sums.len()]
            .map(|count| format!("{{{}}}", numbers.by_ref().take(count).collect::<Vec<_>>().join(",")));
        let (rows, depth, lists) = (4 * sums.len(), word_depth * b.len(), lists.join(", "));
        let constraints =
            format!("={sum},").repeat(sums.len()) + &"r,".repeat(a.len() + b.len()) + &vec![sum; sums.len()].join(",");
        let starts: Vec<String> = sums.iter().map(|sum| format!("{} {sum}", type_name(ty))).collect();
        let word = |&value: &Value| format!("i32 {}", self.temporary(format!("bitcast {} to i32", self.typed(value))));
        let arguments = [Vec::from_iter(a.iter().chain(b).map(word)), starts].concat().join(", ");
        let all = format!("{{{}}}", vec![type_name(ty); sums.len()].join(", "));
        let call = self.temporary(format!(
            r#"call {all} asm "mma.sync.aligned.m{rows}n8k{depth}.row.col.{types} {lists};", "{constraints}"({arguments}) #1"#
        ));
        (0..sums.len()).map(|index| self.temporary(format!("extractvalue {all} {call}, {index}"))).collect()
    }
}
