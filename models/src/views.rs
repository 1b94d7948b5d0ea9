//! Rearranges a checkpoint's tensors into those that a graph reads. The new ones are views, so nothing is copied.

use std::collections::BTreeMap;

use crate::checkpoint::{Checkpoint, StoredTensor};
use crate::graph::check::{MAX_DIMENSION, check_expert_count};
use crate::{ModelError, Result};

/// The tensors of one layer, which are named without their `blk.N.`.
pub struct Layer<'a> {
    prefix: &'a str,
    tensors: &'a mut BTreeMap<String, StoredTensor>,
}

impl Checkpoint {
    /// A positive count, by its key without the architecture's prefix.
    pub fn count(&self, key: &str) -> Option<usize> {
        self.metadata.integer(&self.metadata.own_key(key))?.try_into().ok().filter(|&count| count > 0)
    }

    /// Removes the architecture's keys that start in any of these ways.
    pub fn drop_keys(&mut self, starts: &[&str]) {
        let starts: Vec<String> = starts.iter().map(|start| self.metadata.own_key(start)).collect();
        self.metadata.retain(|key| !starts.iter().any(|start| key.starts_with(start)));
    }

    pub fn each_layer(&mut self, mut each: impl FnMut(&mut Layer) -> Result<()>) -> Result<()> {
        let norms = ["attn_norm.weight", "attn_output_norm.weight", "ln1.weight"];
        let prefixes = self.tensors.keys().filter_map(|name| norms.iter().find_map(|norm| name.strip_suffix(norm)));
        let prefixes: Vec<String> = prefixes.map(|prefix| prefix.trim_end_matches("hc_").into()).collect();
        prefixes.iter().try_for_each(|prefix| each(&mut Layer { prefix, tensors: &mut self.tensors }))
    }

    /// Gives a tensor rows of this width, if it exists and can have them.
    pub fn reshape(&mut self, name: &str, cols: usize) {
        let reshaped = self.tensors.get(name).and_then(|tensor| tensor.reshaped(cols));
        self.tensors.extend(reshaped.map(|tensor| (name.into(), tensor)));
    }

    /// Changes each number of the vectors with such names.
    pub fn change_vectors(&mut self, is_named: fn(&str) -> bool, change: fn(f32) -> f32) {
        let vectors = self.tensors.iter_mut().filter(|(_, tensor)| tensor.rows == 1 && tensor.cols <= MAX_DIMENSION);
        for (_, vector) in vectors.filter(|(name, _)| is_named(name)) {
            *vector = StoredTensor::matrix(vector.read_floats().into_iter().map(change), vector.cols);
        }
    }

    /// Gives each matrix a tensor of its own, where a file of any family has several in one or one in several.
    pub fn unfuse(&mut self) -> Result<()> {
        let experts = self.count("expert_count");
        experts.map_or(Ok(()), check_expert_count)?;
        self.each_layer(|layer| {
            if let Some(count) = experts {
                let halves = |rows: usize| vec![("ffn_gate_exps", rows / 2), ("ffn_up_exps", rows / 2)];
                layer.split("ffn_gate_up_exps", count, halves)?;
                ["ffn_gate", "ffn_up", "ffn_down"].into_iter().try_for_each(|part| layer.stack(part, count))?;
            }
            if let Some(values) = layer.cols("ssm_out.weight") {
                layer.split("attn_qkv_gate", 1, |rows| {
                    vec![("attn_qkv", rows.saturating_sub(values)), ("attn_gate", values)]
                })?;
                layer.split("ssm_beta_alpha", 1, |rows| vec![("ssm_beta", rows / 2), ("ssm_alpha", rows / 2)])
            } else {
                layer.cols("attn_output.weight").map_or(Ok(()), |queries| layer.split_qkv(queries))
            }
        })
    }
}

/// Divides each matrix that reads two values side by side, and whose name ends so, into a `left` and a `right` one.
pub fn halve(checkpoint: &mut Checkpoint, ending: &str) -> Result<()> {
    let whole: Vec<_> =
        checkpoint.tensors.extract_if(.., |name, _| name.ends_with(&format!("{ending}.weight"))).collect();
    for (name, tensor) in whole {
        let odd = || ModelError::UnsupportedShape(format!("the halves of {name:?} are not whole blocks"));
        let named = ["left", "right"].map(|side| format!("{}{side}.weight", name.trim_end_matches("weight")));
        checkpoint.tensors.extend(named.into_iter().zip(tensor.halves().ok_or_else(odd)?));
    }
    Ok(())
}

impl Layer<'_> {
    fn name(&self, part: &str) -> String {
        format!("{}{part}", self.prefix)
    }

    pub fn get(&self, part: &str) -> Option<&StoredTensor> {
        self.tensors.get(&self.name(part))
    }

    pub fn cols(&self, part: &str) -> Option<usize> {
        self.get(part).map(|tensor| tensor.cols)
    }

    pub fn take(&mut self, part: &str) -> Option<StoredTensor> {
        self.tensors.remove(&self.name(part))
    }

    pub fn add(&mut self, part: &str, tensor: StoredTensor) -> Result<()> {
        let name = self.name(part);
        match self.tensors.insert(name.clone(), tensor) {
            Some(_) => Err(ModelError::Inconsistent(format!("it holds {name:?} in two forms"))),
            None => Ok(()),
        }
    }

    /// Replaces a tensor, if it exists.
    pub fn change(&mut self, part: &str, change: impl FnOnce(StoredTensor) -> StoredTensor) {
        if let Some(tensor) = self.take(part) {
            self.tensors.insert(self.name(part), change(tensor));
        }
    }

    /// Divides each of the `count` matrices in the weight `fused`, if it exists. `parts_of` names the weights that share
    /// a matrix's rows.
    pub fn split(
        &mut self,
        fused: &str,
        count: usize,
        parts_of: impl Fn(usize) -> Vec<(&'static str, usize)>,
    ) -> Result<()> {
        let name = self.name(&format!("{fused}.weight"));
        let Some(fused) = self.tensors.remove(&name) else { return Ok(()) };
        let stride = fused.rows / count;
        let parts = parts_of(stride);
        let rows = parts.iter().map(|part| part.1).sum::<usize>().saturating_mul(count);
        if parts.iter().any(|part| part.1 == 0) || rows != fused.rows || count > MAX_DIMENSION {
            return Err(ModelError::Inconsistent(format!("the {} rows of {name:?} do not fit its parts", fused.rows)));
        }
        let mut first = 0;
        for (part, rows) in parts {
            let starts = (0..count).map(|index| (&fused, index * stride + first));
            self.add(&format!("{part}.weight"), StoredTensor::gathered(starts, rows))?;
            first += rows;
        }
        Ok(())
    }

    /// Divides `attn_qkv`, if it exists, where the queries take this many rows.
    pub fn split_qkv(&mut self, queries: usize) -> Result<()> {
        self.split("attn_qkv", 1, |rows| {
            let keys = rows.saturating_sub(queries) / 2;
            vec![("attn_q", queries), ("attn_k", keys), ("attn_v", keys)]
        })
    }

    /// Puts the weights that one [`Self::split`] made, if it made any, one below another.
    pub fn join(&mut self, parts: &[&str], whole: &str) -> Result<()> {
        let parts: Vec<StoredTensor> = parts.iter().filter_map(|part| self.take(&format!("{part}.weight"))).collect();
        let form = |tensor: &StoredTensor| (tensor.cols, tensor.weight_type.name);
        if parts.iter().any(|part| form(part) != form(&parts[0]) || part.rows > MAX_DIMENSION) {
            return Err(ModelError::Inconsistent(format!("the parts of {:?} differ", self.name(whole))));
        }
        let rows = parts.iter().flat_map(|part| (0..part.rows).map(move |row| (part, row)));
        if parts.is_empty() { Ok(()) } else { self.add(&format!("{whole}.weight"), StoredTensor::gathered(rows, 1)) }
    }

    /// Joins the experts' own tensors, such as `ffn_up.0`, if they exist.
    fn stack(&mut self, part: &str, count: usize) -> Result<()> {
        let Some(first) = self.get(&format!("{part}.0.weight")).cloned() else { return Ok(()) };
        let form = |tensor: &StoredTensor| (tensor.rows, tensor.cols, tensor.weight_type.name);
        let take = |expert| {
            let name = self.name(&format!("{part}.{expert}.weight"));
            let problem = match self.tensors.remove(&name) {
                Some(tensor) if form(&tensor) == form(&first) => return Ok(tensor),
                Some(_) => "differs from the first expert's in shape or type",
                None => "is missing",
            };
            Err(ModelError::Inconsistent(format!("tensor {name:?} {problem}")))
        };
        let experts = (0..count).map(take).collect::<Result<Vec<_>>>()?;
        let stacked = StoredTensor::gathered(experts.iter().map(|one| (one, 0)), first.rows);
        self.add(&format!("{part}_exps.weight"), stacked)
    }
}
