//! Finds the `mmproj` file that goes with a model, by their names.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::Eyes;
use crate::files::shared_words;

impl Eyes {
    /// For a file that is an `mmproj`, and lies so many folders above a model's: its rank, of which the lowest is best. Those most
    /// like the model in name come first, then the nearest, and then the most exact of those that are quick to run.
    pub fn rank(name: &str, distance: usize, model: &str) -> Option<impl Ord + use<>> {
        let own = name.to_ascii_lowercase();
        let kind = ["-f16", ".f16", "bf16", "f32", "q8_0"].iter().take_while(|kind| !own.contains(*kind)).count();
        (own.contains("mmproj") && own.ends_with(".gguf")).then(|| (Reverse(likeness(name, model)), distance, kind))
    }

    /// Where a model's encoder may be, the likeliest first: in its own files, and in each `mmproj` nearby. Then those nearby
    /// that are named for another model.
    pub fn places(path: &Path, architecture: &str) -> [Vec<PathBuf>; 2] {
        if !Self::may_serve(architecture) {
            return Default::default();
        }
        let [own, others] = path.is_file().then(|| beside(path)).flatten().unwrap_or_default();
        [[path.into()].into_iter().chain(own).collect(), others]
    }
}

fn likeness(name: &str, model: &str) -> Option<usize> {
    shared_words(name, &["mmproj", "model"], model)
}

/// Repositories keep such files beside the model, or above the folder of a quant.
fn beside(model: &Path) -> Option<[Vec<PathBuf>; 2]> {
    let (name, whole) = (model.file_name()?.to_str()?, std::path::absolute(model).ok()?);
    let files = whole.ancestors().skip(1).take(2).enumerate().flat_map(|(distance, folder)| {
        folder.read_dir().into_iter().flatten().flatten().map(move |file| (distance, file.path()))
    });
    // In Hugging Face's cache, they are all of the model's own repository, however they are named.
    let is_repository = whole.ancestors().skip(2).take(2).any(|folder| folder.ends_with("snapshots"));
    let rank = |(distance, path): (usize, PathBuf)| {
        let own = path.file_name()?.to_str()?;
        Some((Eyes::rank(own, distance, name)?, is_repository || likeness(own, name).is_some(), path))
    };
    let mut ranked: Vec<_> = files.filter(|(_, path)| *path != whole).filter_map(rank).collect();
    ranked.sort();
    Some([true, false].map(|wanted| ranked.iter().filter(|one| one.1 == wanted).map(|one| one.2.clone()).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_encoder_goes_with_its_own_model_before_one_that_names_none() {
        let folder = tempfile::tempdir().unwrap();
        let inner = folder.path().join("Q4_K_M");
        std::fs::create_dir(&inner).unwrap();
        let model = inner.join("Qwen3.5-9B-Q4_K_M.gguf");
        let found = ["Qwen3.5-9B.mmproj-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-model-BF16.gguf"];
        let others = ["mmproj-Qwen3.5-4B-F16.gguf", "mmproj-gemma-3-4b-it-f16.gguf", "mmproj.txt", "Qwen3.5-9B.gguf"];
        let paths = found.iter().chain(&others).map(|name| folder.path().join(name));
        paths.chain([model.clone()]).for_each(|path| std::fs::write(path, "").unwrap());
        let expected = found.map(|name| folder.path().join(name));
        let [own, passed_over] = Eyes::places(&model, "qwen35");
        assert!(own[1..] == expected && passed_over.len() == 2);
        assert!(Eyes::places(&model, "llama").concat().is_empty());
    }

    #[test]
    fn a_repository_s_encoder_may_have_any_name() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["9B-tuned-Q4_K_M.gguf", "mmproj-9B-Instruct-F16.gguf"]
            .map(|name| folder.path().join("snapshots/0a").join(name));
        std::fs::create_dir_all(paths[0].with_file_name("")).unwrap();
        paths.iter().for_each(|path| std::fs::write(path, "").unwrap());
        assert_eq!(Eyes::places(&paths[0], "qwen35")[0], paths);
    }
}
