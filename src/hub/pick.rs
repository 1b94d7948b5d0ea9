//! Finds the GGUF model to download: the quant that was named, or the nearest to the default that can run.

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use models::ModelError;

use super::client::{Client, Listing, RemoteFile};
use super::header::is_refusal;
use super::name::RepoName;
use super::quants::{self, Candidate, DEFAULT};

/// Judges a model's files at a commit, before they are downloaded, and says what else is wanted with them.
pub type Vet<'a> = &'a dyn Fn(&Client, &str, &[RemoteFile]) -> Result<Companions>;

#[derive(Clone, Copy, Default)]
pub struct Companions {
    pub drafter: bool,
    pub encoder: bool,
    /// Quants to take in its place, best first, if the user named none.
    pub finer: &'static [&'static str],
}

/// The model's parts in order, and then its companions. If no quant can run, the error is that of the nearest.
pub fn pick(client: &Client, listing: &Listing, name: &RepoName, vet: Vet) -> Result<Vec<RemoteFile>> {
    let id = name.id();
    let mut refusals: Vec<anyhow::Error> = Vec::new();
    for group in quants::by_preference(&listing.files, name)? {
        let candidate = match quants::only(group, name) {
            Ok(candidate) => candidate,
            Err(_) if !refusals.is_empty() => continue,
            Err(ambiguity) => return Err(ambiguity.into()),
        };
        let vetted = describe(client, listing, &candidate, name).and_then(|mut files| {
            let unused = || format!("{:?} of {id} is not downloaded", candidate.path);
            let wanted = vet(client, &listing.commit, &files).with_context(unused)?;
            let offered = |quant: &&str| quants::with_quant(&listing.files, name, quant);
            if let Some(finer) = wanted.finer.iter().filter(|_| name.quant.is_none()).find_map(offered) {
                return pick(client, listing, &finer, vet).map(|files| (files, false));
            }
            let drafter = candidate.drafter(&listing.files).filter(|_| wanted.drafter);
            let encoder = candidate.encoder(&listing.files).filter(|_| wanted.encoder);
            for companion in drafter.into_iter().chain(encoder) {
                files.push(client.require(&listing.commit, companion)?);
            }
            Ok((files, name.quant.is_none() && candidate.quant().as_deref() != Some(DEFAULT)))
        });
        match vetted {
            Ok((files, is_nearest)) => {
                if is_nearest {
                    announce(&id, &candidate, &files, &refusals);
                }
                return Ok(files);
            }
            Err(error) if !is_refusal(&error) => return Err(error),
            Err(error) if is_common_to_all(&error, &refusals) => break,
            Err(error) => refusals.push(error),
        }
    }
    Err(refusals.into_iter().next().expect("the first group was refused"))
}

pub fn describe(client: &Client, listing: &Listing, candidate: &Candidate, name: &RepoName) -> Result<Vec<RemoteFile>> {
    candidate.check_complete(&listing.files, name)?;
    candidate.parts.iter().map(|part| client.require(&listing.commit, part)).collect()
}

/// A fault that two quants share is the model's own, unless it is a type. Each further header would cost megabytes.
fn is_common_to_all(error: &anyhow::Error, earlier: &[anyhow::Error]) -> bool {
    let cause = error.root_cause().to_string();
    !matches!(error.downcast_ref(), Some(ModelError::UnsupportedType { .. }))
        && earlier.iter().any(|other| other.root_cause().to_string() == cause)
}

fn announce(id: &str, chosen: &Candidate, files: &[RemoteFile], refusals: &[anyhow::Error]) {
    refusals.iter().for_each(|refusal| eprintln!("{refusal:#}"));
    let size = HumanBytes(files.iter().map(|file| file.len_bytes).fold(0, u64::saturating_add));
    eprintln!(
        "{id} has no {DEFAULT} that can run, so taking the nearest: {} ({size}). \
         `powerinfer inspect {id}` lists them all.",
        chosen.path
    );
}
