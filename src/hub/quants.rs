//! Tells a repository's quants apart by the names of its files.

use std::collections::BTreeSet;

use models::{Drafter, Eyes};
use std::cmp::Reverse;

use super::name::RepoName;

pub const DEFAULT: &str = "Q4_K_M";

/// The starts of quants' names, by how near their size and quality are to the default's. Any other comes after them.
#[rustfmt::skip]
const NEAREST: &[&str] = &[
    DEFAULT, "Q4_K_XL", "Q4_K", "IQ4", "Q4", "MXFP4", "NVFP4", "Q5_K", "Q5", "Q3_K_XL", "Q3_K_L", "Q3_K_M", "Q6",
    "IQ3_M", "Q3", "IQ3", "Q8", "Q2_K", "IQ2", "BF16", "F16", "FP16", "F32", "FP32",
];

/// The first words of the names of draft models, which guess tokens for the model beside them.
const DRAFTERS: &[&str] = &["dflash", "dspark", "eagle3", "mtp"];

/// Why the list of files yields no model.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoChoice(String);

/// A GGUF model in one file, or in several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// The file's name with its folders, and without its part number and extension.
    pub path: String,
    pub parts: Vec<String>,
}

impl Candidate {
    fn stem(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    fn folder(&self) -> &str {
        self.path.rsplit_once('/').map_or("", |(folder, _)| folder)
    }

    /// The file's name, or its folder's if only that tells the quant.
    fn label(&self) -> &str {
        self.path.rsplit('/').find(|name| quant_of(name).is_some()).unwrap_or(self.stem())
    }

    /// In upper case.
    pub fn quant(&self) -> Option<String> {
        let quant = if mentions(self.label(), DEFAULT) { Some(DEFAULT) } else { quant_of(self.label()) };
        quant.map(str::to_ascii_uppercase)
    }

    /// Whether it lies at the top, or in a folder there that is named for its quant.
    fn is_in_usual_place(&self) -> bool {
        let folder = self.folder();
        folder.is_empty() || !folder.contains('/') && self.quant().is_some_and(|quant| mentions(folder, &quant))
    }

    /// Whether `other` is the same model in fewer files, as some repositories hold it both whole and split.
    fn is_split_copy_of(&self, other: &Self) -> bool {
        let is_beside = self.folder() == other.folder() || self.is_in_usual_place() && other.is_in_usual_place();
        is_beside
            && self.stem() == other.stem()
            && self.quant() == other.quant()
            && self.parts.len() > other.parts.len()
    }

    /// Whether it is a vision projector, a draft model or an imatrix.
    fn is_companion(&self) -> bool {
        let stem = self.stem().to_ascii_lowercase();
        let first_word = stem.split(['-', '.', '_']).next().unwrap_or_default();
        // Models made with an imatrix may say so in their names, but they also name a quant.
        let is_quantised = self.quant().is_some_and(|quant| !quant.starts_with(['B', 'F']));
        self.path.to_ascii_lowercase().contains("mmproj")
            || DRAFTERS.contains(&first_word)
            || first_word == "imatrix"
            || stem.contains("imatrix") && !is_quantised
    }

    /// The `mtp-*.gguf` of its name, in the quant nearest to the default.
    pub fn drafter<'a>(&self, files: &'a [String]) -> Option<&'a String> {
        let name_of = |file: &'a String| file.rsplit('/').next().unwrap_or_default();
        let ranked = files.iter().filter_map(|file| {
            let quant = quant_of(name_of(file)).map(str::to_ascii_uppercase);
            Some((Reverse(Drafter::likeness(name_of(file), self.stem())?), nearness(quant.as_deref()), file))
        });
        ranked.min().map(|(.., file)| file)
    }

    /// The `mmproj` beside it or one folder above that the compiler will take.
    pub fn encoder<'a>(&self, files: &'a [String]) -> Option<&'a String> {
        let folders = [self.folder(), self.folder().rsplit_once('/').map_or("", |(above, _)| above)];
        let ranked = files.iter().filter_map(|file| {
            let (folder, name) = file.rsplit_once('/').unwrap_or(("", file));
            let distance = folders.iter().position(|&near| near == folder)?;
            Some((Eyes::rank(name, distance, self.stem())?, file))
        });
        ranked.min().map(|(.., file)| file)
    }

    /// Its quant if that stands for it alone, or else its path.
    pub fn selector(&self, files: &[String]) -> String {
        let is_enough = |quant: &String| matching(candidates(files), quant) == std::slice::from_ref(self);
        self.quant().filter(is_enough).unwrap_or_else(|| self.path.clone())
    }

    pub fn check_complete(&self, files: &[String], name: &RepoName) -> Result<(), NoChoice> {
        match self.parts.iter().find(|part| !files.contains(part)) {
            Some(part) => {
                Err(NoChoice(format!("{} lacks {part:?}, a part of that model; choose another quant", name.id())))
            }
            None => Ok(()),
        }
    }
}

/// A quant's place in [`NEAREST`].
fn nearness(quant: Option<&str>) -> usize {
    NEAREST.iter().position(|start| quant.is_some_and(|quant| quant.starts_with(start))).unwrap_or(NEAREST.len())
}

/// The first part of each model among these files.
pub fn models_among(files: &[String]) -> Vec<String> {
    candidates(files).into_iter().filter_map(|candidate| candidate.parts.into_iter().next()).collect()
}

pub fn has_models(files: &[String]) -> bool {
    !candidates(files).is_empty()
}

/// The models that `name` may stand for, in groups of one quant, of which there is at least one. The best comes first.
pub fn by_preference(files: &[String], name: &RepoName) -> Result<Vec<Vec<Candidate>>, NoChoice> {
    let mut all = candidates(files);
    let id = name.id();
    if all.is_empty() {
        return Err(NoChoice(match name.quant {
            Some(_) => format!("{id} has no GGUF model; for safetensors, leave out the quant and use --quant"),
            None => {
                format!("{id} has neither a GGUF model nor safetensors with a config.json; choose another repository")
            }
        }));
    }
    if let Some(wanted) = &name.quant {
        let offered: BTreeSet<_> = all.iter().map(|one| one.quant().unwrap_or_else(|| one.path.clone())).collect();
        let found = matching(all, wanted);
        if found.is_empty() {
            let offered = Vec::from_iter(offered).join(", ");
            return Err(NoChoice(format!("{id} has no {wanted}; write {id}:QUANT with one of {offered}")));
        }
        return Ok(vec![found]);
    }
    all.sort_by_cached_key(|candidate| {
        let quant = candidate.quant();
        (nearness(quant.as_deref()), quant)
    });
    Ok(all.chunk_by(|a, b| a.quant() == b.quant()).map(<[_]>::to_vec).collect())
}

/// The name of a repository's one model in this quant, if it has just one.
pub fn with_quant(files: &[String], name: &RepoName, quant: &str) -> Option<RepoName> {
    (matching(candidates(files), quant).len() == 1).then(|| RepoName { quant: Some(quant.into()), ..name.clone() })
}

/// The `mmproj` for the model that starts with this file.
pub fn encoder_for<'a>(files: &'a [String], entry: &String) -> Option<&'a String> {
    candidates(std::slice::from_ref(entry)).first()?.encoder(files)
}

/// A group's one model. Among several, only the user can choose.
pub fn only(mut group: Vec<Candidate>, name: &RepoName) -> Result<Candidate, NoChoice> {
    if group.len() == 1 {
        return Ok(group.remove(0));
    }
    let id = name.id();
    let quant = group.first().and_then(Candidate::quant).unwrap_or_else(|| "GGUF".into());
    let paths: Vec<_> = group.iter().map(|candidate| candidate.path.as_str()).collect();
    Err(NoChoice(format!("{id} has several {quant} models; write {id}:NAME with one of {}", paths.join(", "))))
}

/// The first file of the model that `name` stands for, among only some of a repository's files.
///
/// So only the default stands in for a missing quant. And a file in an unusual folder may have a namesake, so it must
/// be named with its folder, unless `takes_any_folder`.
pub fn among_some(files: &[String], name: &RepoName, takes_any_folder: bool) -> Option<String> {
    let wanted = name.quant.as_deref().unwrap_or(DEFAULT);
    let found = only(matching(candidates(files), wanted), name).ok()?;
    found.check_complete(files, name).ok()?;
    let is_named_folder = found.is_in_usual_place() && mentions(found.folder(), &wanted.to_ascii_uppercase());
    let is_certain = found.folder().is_empty() || is_named_folder || wanted.contains('/');
    found.parts.into_iter().next().filter(|_| is_certain || takes_any_folder)
}

/// Those with this path, or else with this file name, or else with this quant.
fn matching(mut all: Vec<Candidate>, wanted: &str) -> Vec<Candidate> {
    let wanted = wanted.to_ascii_uppercase();
    let wanted = wanted.strip_suffix(".GGUF").unwrap_or(&wanted);
    let wanted = split_part(wanted).map_or(wanted, |(path, ..)| path);
    let tests: [&dyn Fn(&Candidate) -> bool; 3] = [
        &|candidate| candidate.path.eq_ignore_ascii_case(wanted),
        &|candidate| candidate.stem().eq_ignore_ascii_case(wanted),
        &|candidate| mentions(candidate.label(), wanted),
    ];
    let test = tests.into_iter().find(|test| all.iter().any(test));
    all.retain(|candidate| test.is_some_and(|test| test(candidate)));
    all
}

/// In the order of their paths.
fn candidates(files: &[String]) -> Vec<Candidate> {
    const MAX_PARTS: usize = 999;
    let candidate = |file: &String| {
        let path = file.strip_suffix(".gguf")?;
        match split_part(path) {
            Some((path, 1, count @ 1..=MAX_PARTS)) => {
                let parts = (1..=count).map(|part| format!("{path}-{part:05}-of-{count:05}.gguf")).collect();
                Some(Candidate { path: path.into(), parts })
            }
            Some(_) => None,
            None => Some(Candidate { path: path.into(), parts: vec![file.clone()] }),
        }
    };
    let mut all: Vec<Candidate> = files.iter().filter_map(candidate).filter(|one| !one.is_companion()).collect();
    all.sort_by(|a, b| a.path.cmp(&b.path));
    let is_copy = |one: &Candidate| one.parts.len() > 1 && all.iter().any(|other| one.is_split_copy_of(other));
    all.iter().filter(|one| !is_copy(one)).cloned().collect()
}

/// Takes `NAME-00002-of-00003` apart.
fn split_part(path: &str) -> Option<(&str, usize, usize)> {
    let (rest, count) = path.rsplit_once("-of-").or_else(|| path.rsplit_once("-OF-"))?;
    let (path, part) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
    Some((path, number(part)?, number(count)?))
}

/// Whether the quant is a whole word of the name: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn mentions(stem: &str, quant: &str) -> bool {
    let stem = format!("-{}-", stem.to_ascii_uppercase());
    let is_word = |at: usize| stem[..at].ends_with(['-', '.', '_']) && stem[at + quant.len()..].starts_with(['-', '.']);
    stem.match_indices(quant).any(|(at, _)| is_word(at))
}

fn quant_of(stem: &str) -> Option<&str> {
    let is_quant = |word: &&str| {
        let letters = word.find(|c: char| c.is_ascii_digit()).map(|at| word[..at].to_ascii_uppercase());
        letters.is_some_and(|letters| ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"].contains(&letters.as_str()))
    };
    stem.rsplit(['-', '.']).find_map(|word| {
        let ends = word.match_indices('_').map(|(at, _)| &word[at + 1..]);
        std::iter::once(word).chain(ends).find(is_quant)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(files: &str) -> Vec<String> {
        files.split_whitespace().map(String::from).collect()
    }

    fn chosen(files: &str, model: &str) -> String {
        let files = listed(files);
        let name = RepoName::parse(model).unwrap();
        let first = by_preference(&files, &name).and_then(|mut groups| only(groups.remove(0), &name));
        let whole = first.and_then(|first| first.check_complete(&files, &name).map(|()| first));
        whole.map_or_else(|error| error.to_string(), |model| model.parts.join(" "))
    }

    #[test]
    fn a_quant_is_matched_as_a_whole_word_in_any_case() {
        let files = "m-BF16.gguf m.f16.gguf m-Q4_K_M.gguf m-Q4_K.gguf m-UD-Q4_K_XL.gguf mmproj-m-F16.gguf README.md";
        assert_eq!(chosen(files, "a/b"), "m-Q4_K_M.gguf");
        assert_eq!(chosen(files, "a/b:F16"), "m.f16.gguf");
        assert_eq!(chosen(files, "a/b:q4_k"), "m-Q4_K.gguf");
        assert_eq!(chosen(files, "a/b:UD-Q4_K_XL"), "m-UD-Q4_K_XL.gguf");
        assert!(chosen(files, "a/b:Q2_K").ends_with("one of BF16, F16, Q4_K, Q4_K_M, Q4_K_XL"));
    }

    #[test]
    fn the_nearest_stands_in_for_the_default_but_not_for_a_named_quant() {
        let nearest_first = listed("m-UD-Q4_K_XL m_q4_k_s m-IQ4_XS m-Q4_0 m-Q5_K_M m-Q3_K_M m-Q8_0 m-Q2_K m-F16 m");
        for (index, nearest) in nearest_first.iter().enumerate() {
            let files: String = nearest_first[index..].iter().rev().map(|path| format!("{path}.gguf ")).collect();
            assert_eq!(chosen(&files, "a/b"), format!("{nearest}.gguf"));
        }
        assert!(chosen("m-Q8_0.gguf", "a/b:Q4_0").contains("has no Q4_0"));
    }

    #[test]
    fn files_beside_a_model_are_never_taken_for_it() {
        let beside = "mtp-m-Q4_K_M.gguf MTP/mtp-m-Q8_0.gguf dflash-m-Q4_K_M.gguf Eagle3-m-Q4_K_M.gguf \
                      dspark-m-Q4_0.gguf mmproj-Q4_K_M.gguf m.mmproj-Q8_0.gguf \
                      imatrix.gguf imatrix-Q4_K_M.gguf m-BF16.imatrix.gguf";
        assert!(chosen(beside, "a/b").contains("neither a GGUF model"));
        for model in ["m-Q8_0.gguf", "m-MTP-Q8_0.gguf", "m-Q8_0-imatrix.gguf", "imatrix/m-Q8_0.gguf"] {
            let files = format!("{beside} {model}");
            assert_eq!([chosen(&files, "a/b"), chosen(&files, "a/b:Q8_0")], [model; 2]);
        }
    }

    #[test]
    fn an_encoder_is_chosen_by_its_name_its_place_and_its_type() {
        let encoder = |files: &[String]| candidates(files)[0].encoder(files).cloned();
        let best_first = "Q8_0/mmproj-m-F32 mmproj-m-f16 mmproj-m-BF16 m.mmproj-Q8_0 mmproj-m-Q4_0 mmproj-n-F16";
        let mut files: Vec<String> = listed(best_first).iter().rev().map(|path| format!("{path}.gguf")).collect();
        files.splice(..0, listed("Q8_0/m-Q8_0.gguf old/mmproj-m-F16.gguf mmproj-m-F16.txt"));
        while files.len() > 3 {
            assert_eq!(encoder(&files), files.pop());
        }
        assert_eq!(encoder(&files), None);
    }

    #[test]
    fn an_ambiguous_quant_is_settled_by_the_file_name() {
        let files = "small-Q4_K_M.gguf large-Q4_K_M.gguf";
        assert!(chosen(files, "a/b").ends_with("one of large-Q4_K_M, small-Q4_K_M"));
        assert_eq!(chosen(files, "a/b:small-Q4_K_M.gguf"), "small-Q4_K_M.gguf");
    }

    #[test]
    fn files_of_one_name_in_different_folders_are_different_models() {
        let files = "m-Q4_K_M.gguf old/m-Q4_K_M.gguf Q8_0/model.gguf Q6_K/model.gguf";
        assert!(chosen(files, "a/b").ends_with("one of m-Q4_K_M, old/m-Q4_K_M"));
        assert_eq!(chosen(files, "a/b:m-Q4_K_M"), "m-Q4_K_M.gguf");
        assert_eq!(chosen(files, "a/b:old/m-Q4_K_M.gguf"), "old/m-Q4_K_M.gguf");
        assert_eq!(chosen(files, "a/b:Q8_0"), "Q8_0/model.gguf");
        assert!(chosen(files, "a/b:model").ends_with("one of Q6_K/model, Q8_0/model"));
        let files = listed(files);
        let selectors: Vec<_> = candidates(&files).iter().map(|one| one.selector(&files)).collect();
        assert_eq!(selectors, ["Q6_K", "Q8_0", "m-Q4_K_M", "old/m-Q4_K_M"]);
    }

    #[test]
    fn split_models_need_every_part() {
        let [first, second] = [1, 2].map(|part| format!("Q8_0/m-Q8_0-0000{part}-of-00002.gguf"));
        assert_eq!(chosen(&format!("{second} {first}"), "a/b:Q8_0"), format!("{first} {second}"));
        assert_eq!(chosen(&format!("{second} {first}"), &format!("a/b:{first}")), format!("{first} {second}"));
        assert_eq!(chosen(&format!("{first} {second} m-Q8_0.gguf"), "a/b:Q8_0"), "m-Q8_0.gguf");
        assert!(chosen(&first, "a/b:Q8_0").contains(&second));
    }
}
