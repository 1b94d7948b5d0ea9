//! Runs a GPU kernel on the CPU, a statement at a time across a whole workgroup, so that tests need no GPU.
//!
//! It traps on an access that is out of bounds or misaligned, on a read of unwritten memory, on a race in shared
//! memory, and on a barrier or a collective that only some threads reach.

mod arithmetic;
mod memory;

use arithmetic::{Inputs, Registers, add_halves, add_short_floats, add_signed_bytes, evaluate};
pub use memory::Buffer;
use memory::RaceDetector;

use crate::{Address, Element, Expr, Kernel, Memory, Statement, Type, Value, Verified};

/// The part of a buffer that a parameter is bound to.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub buffer: usize,
    pub offset: usize,
    pub len_bytes: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("kernel {kernel} trapped in workgroup {workgroup:?}: {cause}")]
pub struct Trap {
    pub kernel: String,
    pub workgroup: [u32; 3],
    pub cause: String,
}

/// # Panics
/// If there is not one binding for each parameter, within its buffer.
pub fn run(kernel: &Verified, buffers: &mut [Buffer], bindings: &[Binding]) -> Result<(), Trap> {
    assert_eq!(bindings.len(), kernel.params.len(), "one binding for each parameter");
    let threads = kernel.shape.threads as usize;
    let mut machine = Machine {
        kernel,
        buffers,
        bindings,
        shared: Buffer::unwritten(kernel.shared_bytes as usize),
        races: RaceDetector::new(kernel.shared_bytes as usize),
        values: Registers::new(kernel.values.len(), threads),
        vars: Registers::new(kernel.vars.len(), threads),
        result: vec![0; threads],
        workgroup: [0; 3],
    };
    let everyone: Vec<usize> = (0..threads).collect();
    let [width, height, depth] = kernel.shape.grid;
    for workgroup in (0..depth).flat_map(|z| (0..height).flat_map(move |y| (0..width).map(move |x| [x, y, z]))) {
        machine.workgroup = workgroup;
        machine.shared.forget();
        machine.races.barrier();
        machine.run(&kernel.body, &everyone).map_err(|cause| Trap { kernel: kernel.name.clone(), workgroup, cause })?;
    }
    Ok(())
}

struct Machine<'a> {
    kernel: &'a Kernel,
    buffers: &'a mut [Buffer],
    bindings: &'a [Binding],
    shared: Buffer,
    races: RaceDetector,
    values: Registers,
    vars: Registers,
    result: Vec<u32>,
    workgroup: [u32; 3],
}

type Outcome = Result<(), String>;

impl Machine<'_> {
    /// `active` lists the threads that take part, in order.
    fn run(&mut self, statements: &[Statement], active: &[usize]) -> Outcome {
        let everyone = active.len() == self.kernel.shape.threads as usize;
        for statement in statements {
            match statement {
                Statement::Let(value, expr) => {
                    if matches!(expr, Expr::ShuffleXor(..)) {
                        self.whole_subgroups(active)?;
                    }
                    let (types, workgroup) = (&self.kernel.values, self.workgroup);
                    let inputs = Inputs { types, values: &self.values, vars: &self.vars, workgroup };
                    evaluate(expr, &inputs, &mut self.result);
                    self.values.of_mut(value.0).copy_from_slice(&self.result);
                }
                Statement::Set(var, value) => {
                    let (to, from) = (self.vars.of_mut(var.0), self.values.of(value.0));
                    if everyone {
                        to.copy_from_slice(from);
                    } else {
                        active.iter().for_each(|&thread| to[thread] = from[thread]);
                    }
                }
                Statement::Load { results, element, address } => self.load(results, *element, address, active)?,
                Statement::Store { values, element, address } => self.store(values, *element, address, active)?,
                Statement::If { condition, body } => {
                    let condition = self.values.of(condition.0);
                    let taken: Vec<usize> = active.iter().copied().filter(|&thread| condition[thread] != 0).collect();
                    if !taken.is_empty() {
                        self.run(body, &taken)?;
                    }
                }
                Statement::For { index, start, end, step, body } => {
                    self.result.copy_from_slice(self.values.of(start.0));
                    self.values.of_mut(index.0).copy_from_slice(&self.result);
                    let mut looping = active.to_vec();
                    loop {
                        looping.retain(|&thread| self.values.of(index.0)[thread] < self.values.of(end.0)[thread]);
                        if looping.is_empty() {
                            break;
                        }
                        self.run(body, &looping)?;
                        self.values.of_mut(index.0).iter_mut().for_each(|at| *at = at.saturating_add(*step));
                    }
                }
                Statement::Barrier if everyone => self.races.barrier(),
                Statement::Barrier => return Err("only some threads reach a barrier".to_owned()),
                Statement::Mma { results, a, b, starts } => self.mma(results, a, b, starts, active)?,
                Statement::Stage { from, to } => self.stage(from, to, active)?,
                Statement::Block { op, .. } => return Err(format!("{op:?} runs only on the CPU")),
            }
        }
        Ok(())
    }

    fn whole_subgroups(&self, active: &[usize]) -> Outcome {
        let size = self.kernel.shape.subgroup as usize;
        let whole =
            |run: &[usize]| run.len() == size && run[0].is_multiple_of(size) && run[size - 1] == run[0] + size - 1;
        if active.chunks(size).all(whole) { Ok(()) } else { Err("only part of a subgroup reaches a collective".into()) }
    }

    fn mma(
        &mut self,
        results: &[Value; 4],
        a: &[Value],
        b: &[Value],
        starts: &[Value; 4],
        active: &[usize],
    ) -> Outcome {
        self.whole_subgroups(active)?;
        let types = [results[0], b[0]].map(|value| self.kernel.type_of(value));
        for (index, (result, start)) in results.iter().zip(starts).enumerate() {
            self.result.copy_from_slice(self.values.of(start.0));
            for (depth, b) in b.iter().enumerate() {
                let (a, b) = (self.values.of(a[2 * depth + index / 2].0), self.values.of(b.0));
                for &thread in active {
                    let (row, column) = (thread / 4 * 4, thread / 32 * 32 + (thread % 4 * 2 + index % 2) * 4);
                    let words = (0..4).map(|t| (a[row + t], b[column + t]));
                    let sum = &mut self.result[thread];
                    *sum = match types {
                        [_, Type::Float] => words.fold(*sum, add_short_floats),
                        [Type::Float, _] => words.fold(*sum, add_halves),
                        _ => words.fold(*sum, add_signed_bytes),
                    };
                }
            }
            self.values.of_mut(result.0).copy_from_slice(&self.result);
        }
        Ok(())
    }

    fn stage(&mut self, from: &Address, to: &Address, active: &[usize]) -> Outcome {
        let Memory::Param(index) = from.memory else { unreachable!("the verifier has checked the source") };
        for &thread in active {
            let (source, target) = (self.locate(from, 16, thread, false)?, self.locate(to, 16, thread, true)?);
            // Not even this thread may use the bytes before a barrier.
            self.races.races(target, 16, usize::from(u16::MAX), true);
            match self.buffers[self.bindings[index as usize].buffer].read(source, 16) {
                Some(bytes) => self.shared.write(target, bytes),
                None => return Err(self.describe(from, thread, "reads unwritten memory")),
            }
        }
        Ok(())
    }

    /// Checks one thread's access, and finds its place in the buffer.
    #[inline(always)]
    fn locate(&mut self, address: &Address, size: usize, thread: usize, writes: bool) -> Result<usize, String> {
        let at = self.values.of(address.offset.0)[thread] as usize + address.displacement as usize;
        let (start, len_bytes) = match address.memory {
            Memory::Param(index) => (self.bindings[index as usize].offset, self.bindings[index as usize].len_bytes),
            Memory::Shared => (0, self.shared.len_bytes()),
        };
        let problem = if at + size > len_bytes {
            "is out of bounds"
        } else if (start + at) & (size - 1) != 0 {
            "is misaligned"
        } else if address.memory == Memory::Shared && self.races.races(at, size, thread, writes) {
            "races with another thread"
        } else {
            return Ok(start + at);
        };
        Err(self.describe(address, thread, problem))
    }

    #[cold]
    fn describe(&self, address: &Address, thread: usize, problem: &str) -> String {
        let at = self.values.of(address.offset.0)[thread] as usize + address.displacement as usize;
        let memory = match address.memory {
            Memory::Param(index) => &self.kernel.params[index as usize].name,
            Memory::Shared => "shared memory",
        };
        format!("thread {thread}'s access to byte {at} of {memory} {problem}")
    }

    fn load(&mut self, results: &[Value], element: Element, address: &Address, active: &[usize]) -> Outcome {
        let size = element.bytes() * results.len();
        for &thread in active {
            let at = self.locate(address, size, thread, false)?;
            let buffer = match address.memory {
                Memory::Param(index) => &self.buffers[self.bindings[index as usize].buffer],
                Memory::Shared => &self.shared,
            };
            let bytes =
                buffer.read(at, size).ok_or_else(|| self.describe(address, thread, "reads unwritten memory"))?;
            for (index, result) in results.iter().enumerate() {
                self.values.of_mut(result.0)[thread] = match element {
                    Element::Byte => u32::from(bytes[0]),
                    Element::Half => u32::from(u16::from_le_bytes([bytes[0], bytes[1]])),
                    Element::Word => u32::from_le_bytes(bytes.as_chunks().0[index]),
                };
            }
        }
        Ok(())
    }

    fn store(&mut self, values: &[Value], element: Element, address: &Address, active: &[usize]) -> Outcome {
        for &thread in active {
            let at = self.locate(address, element.bytes() * values.len(), thread, true)?;
            let buffer = match address.memory {
                Memory::Param(index) => &mut self.buffers[self.bindings[index as usize].buffer],
                Memory::Shared => &mut self.shared,
            };
            for (index, value) in values.iter().enumerate() {
                buffer.write(at + 4 * index, &self.values.of(value.0)[thread].to_le_bytes()[..element.bytes()]);
            }
        }
        Ok(())
    }
}
