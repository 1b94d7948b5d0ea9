//! Maps the IR's loads and stores of bytes onto WGSL's typed arrays.
//!
//! A *view* shows a parameter as an array of units of 4, 8 or 16 bytes. A parameter that is only read has a view for
//! each size of load, so a 16-byte load stays one. Drivers take different variables not to overlap, so memory that is
//! written has one view, whose unit is its narrowest store. Stores of less than a word are atomic updates of a word.

use std::collections::{BTreeMap, BTreeSet};

use artifact::{Capacity, Dialect};
use kernels_ir::{Address, Element, Kernel, Memory, Statement, Type, Value};

pub(super) struct Views<'a> {
    kernel: &'a Kernel,
    window_bytes: u64,
    /// For each parameter.
    windows: Vec<usize>,
    /// The narrowest store to each memory that has any, in bytes.
    narrowest: BTreeMap<Place, u32>,
    used: BTreeSet<View>,
}

/// A parameter's index, or none for shared memory.
type Place = Option<usize>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct View {
    place: Place,
    unit: u32,
    is_atomic: bool,
}

fn place_of(address: &Address) -> Place {
    match address.memory {
        Memory::Param(index) => Some(index as usize),
        Memory::Shared => None,
    }
}

fn find_stores(statements: &[Statement], narrowest: &mut BTreeMap<Place, u32>) {
    for statement in statements {
        match statement {
            Statement::Store { values, element, address } => {
                let bytes = narrowest.entry(place_of(address)).or_insert(u32::MAX);
                *bytes = ((values.len() * element.bytes()) as u32).min(*bytes);
            }
            Statement::If { body, .. } | Statement::For { body, .. } => find_stores(body, narrowest),
            _ => {}
        }
    }
}

impl View {
    fn words(self) -> usize {
        self.unit as usize / 4
    }

    fn type_of(words: usize) -> String {
        if words == 1 { "u32".into() } else { format!("vec{words}<u32>") }
    }

    fn name(self, window: usize) -> String {
        self.place.map_or("tile".into(), |index| format!("p{index}_by{}_window{window}", self.unit))
    }

    /// The index of the `next`th unit of an access of `bytes`.
    ///
    /// It shows the access's alignment, so that a driver can join narrow units, and keeps the displacement outermost,
    /// so that it can become part of the instruction.
    fn index(self, &Address { offset, displacement, .. }: &Address, bytes: u32, next: usize) -> String {
        let step = bytes.max(self.unit);
        let (inner, outer) = if displacement.is_multiple_of(step) {
            (offset.to_string(), displacement / self.unit)
        } else {
            (format!("({offset} + {displacement}u)"), 0)
        };
        let scale = if step > self.unit { format!(" * {}u", step / self.unit) } else { String::new() };
        format!("({inner} >> {}u){scale} + {}u", step.ilog2(), outer as usize + next)
    }
}

impl<'a> Views<'a> {
    pub fn new(kernel: &'a Kernel, dialect: Dialect, planned: Capacity) -> Self {
        let windows = kernel.params.iter().map(|param| dialect.windows(param.extent, planned)).collect();
        let mut narrowest = BTreeMap::new();
        find_stores(&kernel.body, &mut narrowest);
        if kernel.shared_bytes > 0 {
            narrowest.entry(None).or_insert(4);
        }
        Self { kernel, window_bytes: dialect.binding_bytes, windows, narrowest, used: BTreeSet::new() }
    }

    /// The variables of the views that have been used.
    pub fn declarations(&self) -> String {
        let mut text = String::new();
        for &view in &self.used {
            let unit = if view.is_atomic { "atomic<u32>".into() } else { View::type_of(view.words()) };
            let Some(index) = view.place else {
                let count = self.kernel.shared_bytes.div_ceil(view.unit);
                text += &format!("var<workgroup> {}: array<{unit}, {count}>;\n", view.name(0));
                continue;
            };
            let access = if self.narrowest.contains_key(&view.place) { "read_write" } else { "read" };
            for window in 0..self.windows[index] {
                let (binding, name) = (self.windows[..index].iter().sum::<usize>() + window, view.name(window));
                text += &format!("@group(0) @binding({binding}) var<storage, {access}> {name}: array<{unit}>;\n");
            }
        }
        text
    }

    fn view(&mut self, address: &Address, bytes: u32) -> View {
        let place = place_of(address);
        let narrowest = self.narrowest.get(&place).copied();
        let view = View { place, unit: narrowest.unwrap_or(bytes).max(4), is_atomic: narrowest.is_some_and(|n| n < 4) };
        self.used.insert(view);
        view
    }

    fn window_count(&self, view: View) -> usize {
        view.place.map_or(1, |index| self.windows[index])
    }

    /// The statement that `act` makes of a unit, in whichever window holds it.
    fn on_unit(&self, view: View, index: &str, act: impl Fn(String) -> String) -> String {
        let last = self.window_count(view) - 1;
        if last == 0 {
            return act(format!("{}[{index}]", view.name(0)));
        }
        let units = self.window_bytes / u64::from(view.unit);
        let case = |window: usize| {
            let label = if window == last { "default".into() } else { format!("case {window}u") };
            format!("{label}: {{ {} }} ", act(format!("{}[unit & {}u]", view.name(window), units - 1)))
        };
        let cases: String = (0..=last).map(case).collect();
        format!("{{ let unit = {index}; switch unit >> {}u {{ {cases}}} }}", units.ilog2())
    }

    /// Gives a name to a unit, or to the `part` of it.
    fn read(&self, view: View, index: &str, part: &str, name: &str) -> String {
        let value = |unit: String| if view.is_atomic { format!("atomicLoad(&{unit})") } else { unit + part };
        if self.window_count(view) == 1 {
            return self.on_unit(view, index, |unit| format!("let {name} = {}; ", value(unit)));
        }
        let ty = View::type_of(if part.is_empty() { view.words() } else { 1 });
        format!("var {name}: {ty}; {} ", self.on_unit(view, index, |unit| format!("{name} = {};", value(unit))))
    }

    pub fn load(&mut self, results: &[Value], element: Element, address: &Address) -> String {
        let bytes = (results.len() * element.bytes()) as u32;
        let (view, at) = (self.view(address, bytes), format!("({} + {}u)", address.offset, address.displacement));
        let mut text = String::new();
        for (position, result) in results.iter().enumerate() {
            let word = if bytes.max(4) < view.unit {
                let part = format!("[(({at} >> 2u) & {}u) + {position}u]", view.words() - 1);
                text += &self.read(view, &view.index(address, bytes, 0), &part, &format!("{result}_word"));
                format!("{result}_word")
            } else {
                let (next, within) = (position / view.words(), position % view.words());
                let name = format!("{}_unit{next}", results[0]);
                if within == 0 {
                    text += &self.read(view, &view.index(address, bytes, next), "", &name);
                }
                if view.words() == 1 { name } else { format!("{name}[{within}]") }
            };
            let value = match (element, self.kernel.type_of(*result)) {
                (Element::Word, Type::Float) => format!("bitcast<f32>({word})"),
                (Element::Word, _) => word,
                _ => format!("({word} >> (({at} & 3u) * 8u)) & {}u", (1 << (8 * bytes)) - 1),
            };
            text += &format!("let {result} = {value}; ");
        }
        text
    }

    pub fn store(&mut self, values: &[Value], element: Element, address: &Address) -> String {
        let bytes = (values.len() * element.bytes()) as u32;
        let view = self.view(address, bytes);
        if bytes < 4 {
            let (value, mask) = (values[0], (1 << (8 * bytes)) - 1);
            let update = self.on_unit(view, &view.index(address, bytes, 0), |unit| {
                format!("atomicAnd(&{unit}, ~({mask}u << shift)); atomicOr(&{unit}, ({value} & {mask}u) << shift);")
            });
            return format!("{{ let shift = (({} + {}u) & 3u) * 8u; {update} }}", address.offset, address.displacement);
        }
        let bits = |&value: &Value| match self.kernel.type_of(value) {
            Type::Float => format!("bitcast<u32>({value})"),
            _ => value.to_string(),
        };
        let store = |(next, words): (usize, &[Value])| {
            let words = words.iter().map(bits).collect::<Vec<_>>().join(", ");
            self.on_unit(view, &view.index(address, bytes, next), |unit| match view {
                View { is_atomic: true, .. } => format!("atomicStore(&{unit}, {words}); "),
                View { unit: 4, .. } => format!("{unit} = {words}; "),
                _ => format!("{unit} = {}({words}); ", View::type_of(view.words())),
            })
        };
        values.chunks(view.words()).enumerate().map(store).collect()
    }
}
