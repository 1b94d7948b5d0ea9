//! An entry point for each reader of ours, with sound inputs to start from. Fuzzing and the property tests share them.

mod artifact;
mod eyes;
mod gguf;
mod image;
mod imatrix;
mod migration;
mod profile;
mod reply;
mod target;
mod vocabulary;

use std::error::Error;
use std::sync::LazyLock;

use compiler::Source;
use kernels_ir::layout::Row;
use models::Model;
use models::graph::TensorId;
use models::synthetic::Spec;
use models::synthetic::encoders::Contents;
use tempfile::NamedTempFile;

type Outcome = Result<(), Box<dyn Error>>;

pub struct Reader {
    pub name: &'static str,
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Reads the input, and then uses what it read as a command would.
    read: fn(&[u8]) -> Outcome,
}

pub static READERS: [Reader; 10] = [
    Reader { name: "gguf", seeds: gguf::seeds, read: gguf::read },
    Reader { name: "eyes", seeds: eyes::seeds, read: eyes::read },
    Reader { name: "artifact", seeds: artifact::seeds, read: artifact::read },
    Reader { name: "migration", seeds: migration::seeds, read: migration::read },
    Reader { name: "vocabulary", seeds: vocabulary::seeds, read: vocabulary::read },
    Reader { name: "imatrix", seeds: imatrix::seeds, read: imatrix::read },
    Reader { name: "profile", seeds: profile::seeds, read: profile::read },
    Reader { name: "target", seeds: target::seeds, read: target::read },
    Reader { name: "reply", seeds: reply::seeds, read: reply::read },
    Reader { name: "image", seeds: image::seeds, read: image::read },
];

impl Reader {
    /// Whatever the input, nothing panics, and a refusal is one short line that cannot steer a terminal.
    pub fn accepts(&self, input: &[u8]) -> bool {
        let Err(error) = (self.read)(input) else { return true };
        let message = error.to_string();
        assert!(message.len() < 8192 && !message.contains(char::is_control), "{message:?}");
        false
    }
}

fn dense() -> Spec {
    Spec { layers: 1, width: 32, ffn: 96, heads: 2, kv_heads: 1, head_width: 16, vocabulary: 260, ..Spec::default() }
}

/// It has every operation that the dense model lacks.
fn hybrid() -> Spec {
    let (key_heads, value_heads, state_width) = (1, 2, 32);
    Spec { architecture: "qwen35moe", layers: 2, ffn: 32, experts: 4, key_heads, value_heads, state_width, ..dense() }
}

fn source_of(spec: &Spec) -> Source {
    let file = file_of(&[]);
    spec.write(&file).unwrap();
    Source::open(file.path(), Default::default()).unwrap()
}

static DENSE: LazyLock<Source> = LazyLock::new(|| source_of(&dense()));

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn header_of(contents: &Contents) -> Vec<u8> {
    let file = file_of(&[]);
    contents.write(&file).unwrap();
    let mut bytes = std::fs::read(&file).unwrap();
    bytes.truncate(bytes.len() - contents.tensors.iter().map(|t| t.data.len().next_multiple_of(32)).sum::<usize>());
    bytes
}

/// Zeros stand in for the weights, which are not parsed.
fn file_with_header(header: &[u8]) -> NamedTempFile {
    let file = file_of(header);
    file.as_file().set_len(header.len() as u64 + (1 << 20)).unwrap();
    file
}

/// A bad offset or length shows at one end of a tensor or the other.
fn read_outer_rows(model: &Model) {
    for (tensor, id) in model.graph.tensors.iter().zip(0..) {
        let mut row = Row::zeros(tensor.layout, tensor.cols);
        for index in [0, tensor.rows - 1] {
            model.read_row(TensorId(id), index, &mut row);
        }
    }
}
