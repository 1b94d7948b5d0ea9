//! An input is a GGUF header.

use std::sync::LazyLock;

use compiler::{Compilation, Options, Source, Target, read_vocabulary};
use models::Model;
use models::graph::Graph;
use models::synthetic::Spec;
use models::synthetic::encoders::{Contents, Floats, bert};

use super::{Outcome, dense, file_with_header, header_of, hybrid, read_outer_rows, source_of};

fn specs() -> [Spec; 3] {
    [dense(), Spec { architecture: "qwen2", tied: true, types: vec!["F16", "Q4_0"], ..dense() }, hybrid()]
}

static GRAPHS: LazyLock<[Graph; 3]> = LazyLock::new(|| specs().map(|spec| source_of(&spec).model.graph));

pub fn seeds() -> Vec<Vec<u8>> {
    let header = |spec: Spec, is_scaled: bool| {
        let (mut metadata, tensors) = (spec.metadata().unwrap(), spec.tensors().unwrap());
        if is_scaled {
            metadata.insert("general.alignment", 32);
            metadata.insert("llama.rope.scaling.type", "yarn");
            metadata.insert("llama.rope.scaling.factor", 1.0);
            metadata.insert("llama.attention.sliding_window", 4096);
        }
        header_of(&Contents { metadata, tensors })
    };
    specs()
        .into_iter()
        .map(|spec| header(spec, false))
        .chain([header(dense(), true), header_of(&bert("bert", 4, Floats::F16))])
        .collect()
}

pub fn read(header: &[u8]) -> Outcome {
    let file = file_with_header(header);
    let model = Model::open(file.path(), Default::default())?;
    read_outer_rows(&model);
    read_vocabulary(&model.metadata)?;
    // Planning takes a hundred times as long, so it is kept for graphs that are new.
    if !GRAPHS.contains(&model.graph) {
        let source = Source::open(file.path(), Default::default())?;
        Compilation::plan(&source, &Target::parse("cpu")?, &Options::default())?;
    }
    Ok(())
}
