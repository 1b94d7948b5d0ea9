//! One small bad kernel for each rule of the verifier, and for each trap of the interpreter.

use powerinfer_kernels_ir::interpreter::{Binding, Buffer, run};
use powerinfer_kernels_ir::{BinaryOp, Builder, Expr, Kernel, Shape, Statement, Type, Value, verify};

fn kernel(body: impl FnOnce(&Builder)) -> Kernel {
    let k = Builder::new("test", Shape { grid: [1; 3], threads: 16, subgroup: 8 });
    k.buffer("data", 64);
    body(&k);
    k.finish()
}

/// Each thread stores the sum of the numbers below its own index, plus its neighbour's index.
fn sums() -> Kernel {
    kernel(|k| {
        let sum = k.variable(k.thread().to_float().shuffle_xor(1));
        k.repeat(0, k.thread(), 1, |index| sum.set(sum.get() + index.to_float()));
        k.buffer("data", 64).at(k.thread()).set_float(sum.get());
    })
}

fn interpret(kernel: Kernel) -> Result<Buffer, String> {
    let mut buffers = [Buffer::unwritten(64)];
    let outcome = run(&verify(kernel).unwrap(), &mut buffers, &[Binding { buffer: 0, offset: 0, len_bytes: 64 }]);
    outcome.map(|()| buffers[0].clone()).map_err(|trap| trap.cause)
}

#[test]
fn threads_loop_for_different_lengths() {
    let expected: Vec<u8> = (0..16).flat_map(|i: i32| (((i ^ 1) + (0..i).sum::<i32>()) as f32).to_le_bytes()).collect();
    assert_eq!(interpret(sums()).unwrap().read(0, 64).unwrap(), expected);
}

#[test]
fn constants_fold_into_displacements_and_unused_values_go() {
    let text = kernel(|k| {
        let _unused = k.thread().to_float().exp();
        k.buffer("data", 64).at((k.thread() + 2) * 1 + 1).set_ints([k.thread()]);
    });
    let lines: Vec<String> = text.to_string().lines().skip(2).map(|line| line.replace(char::is_numeric, "#")).collect();
    assert!(text.to_string().contains(" + 12] <- ") && lines.len() == 4, "{text}");
}

#[test]
fn the_verifier_names_each_fault() {
    let broken = |change: fn(&mut Kernel)| {
        let mut kernel = sums();
        change(&mut kernel);
        verify(kernel).unwrap_err().problem
    };
    fn define(kernel: &mut Kernel, ty: Type, expr: Expr) {
        kernel.values.push(ty);
        kernel.body.push(Statement::Let(Value(kernel.values.len() as u32 - 1), expr));
    }
    fn thread(kernel: &Kernel) -> Value {
        kernel.body[0].results()[0]
    }
    assert!(broken(|k| k.name = "a; b".into()).contains("identifier"));
    assert!(broken(|k| k.shape.grid[1] = 0).contains("grid"));
    assert!(broken(|k| k.shape.threads = 12).contains("whole subgroups"));
    assert!(broken(|k| k.shape.subgroup = 1).contains("leaves its subgroup"));
    assert!(broken(|k| drop(k.body.remove(0))).contains("not in scope"));
    assert!(broken(|k| k.body.push(k.body[0].clone())).contains("defined twice"));
    assert!(broken(|k| k.vars.clear()).contains("not declared"));
    assert!(broken(|k| k.params[0].written = false).contains("read-only"));
    assert!(broken(|k| k.params.clear()).contains("no parameter"));
    assert!(
        broken(|k| define(k, Type::Float, Expr::Binary(BinaryOp::Add, thread(k), thread(k)))).contains("is not Int")
    );
    assert!(
        verify(kernel(|k| k.buffer("data", 64).set_float(k.float(1.0).sin()))).unwrap_err().problem.contains("CPU")
    );
    assert!(verify(kernel(|k| k.repeat(0, k.thread(), 0, |_| k.barrier()))).unwrap_err().problem.contains("step"));
    let mma = kernel(|k| k.buffer("data", 64).set_ints(k.mma(&[k.thread(); 2], &[k.thread()], k.int(0))));
    assert!(verify(mma).unwrap_err().problem.contains("subgroups of 32"));
    assert!(verify(in_warp(|k| k.stage(k.shared(64), k.buffer("data", 64)))).unwrap_err().problem.contains("staging"));
}

fn in_warp(body: impl FnOnce(&Builder)) -> Kernel {
    Kernel { shape: Shape { grid: [1; 3], threads: 32, subgroup: 32 }, ..kernel(body) }
}

#[test]
fn staged_bytes_arrive_only_with_a_barrier() {
    let copy = |barrier: bool| {
        interpret(in_warp(|k| {
            let (data, shared, is_first) = (k.buffer("data", 64), k.shared(64), k.thread().equals(0));
            k.when(is_first, || data.set_ints([k.int(7); 4]));
            k.when(is_first, || k.stage(data, shared));
            if barrier {
                k.barrier();
            }
            k.when(is_first, || data.at(4).set_ints([shared.at(3).int()]));
        }))
    };
    assert!(copy(false).unwrap_err().contains("races"));
    assert_eq!(copy(true).unwrap().read(16, 4).unwrap(), 7u32.to_le_bytes());
}

#[test]
fn the_interpreter_names_each_trap() {
    let trap = |body: fn(&Builder)| interpret(kernel(body)).unwrap_err();
    assert!(trap(|k| k.buffer("data", 64).at(k.thread() + 1).set_float(0.0)).contains("thread 15's access to byte 64"));
    assert!(trap(|k| (k.buffer("data", 64) + 2).set_float(0.0)).contains("misaligned"));
    assert!(trap(|k| k.buffer("data", 64).set_float(k.buffer("data", 64).float())).contains("unwritten"));
    assert!(trap(|k| k.when(k.thread().below(8), || k.barrier())).contains("barrier"));
    assert!(
        trap(|k| k.when(k.thread().below(4), || k.buffer("data", 64).set_float(k.float(0.0).shuffle_xor(1))))
            .contains("subgroup")
    );
}

#[test]
fn shared_memory_needs_a_barrier_between_threads() {
    let swap = |barrier: bool| {
        interpret(kernel(|k| {
            let shared = k.shared(64);
            shared.at(k.thread()).set_ints([k.thread()]);
            if barrier {
                k.barrier();
            }
            k.buffer("data", 64).at(k.thread()).set_ints([shared.at(k.thread() ^ 15).int()]);
        }))
    };
    assert!(swap(false).unwrap_err().contains("races"));
    assert_eq!(swap(true).unwrap().read(0, 4).unwrap(), 15u32.to_le_bytes());
}
