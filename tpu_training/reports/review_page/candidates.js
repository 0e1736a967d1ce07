// The individuals that a case can be given: the model's, those named during this review, and any by search.
import { galleryNames, groupRowsByName } from "./decisions.js";
import { data, formatCount, formatPercent } from "./dom.js";
import { foldSpelling, listNames } from "./names.js";

const [MAX_SEASON_CANDIDATES, MAX_SEARCH_RESULTS, MAX_THUMBNAILS] = [4, 9, 8];
const vectors = Int8Array.from(atob(data.vectors), (character) => character.charCodeAt(0));
const width = vectors.length / data.images.length;
const individualsByName = new Map(data.individuals.map((individual) => [individual.name, individual]));

// A match by local features outranks any cosine.
function computeSimilarity(row, otherRow) {
  const rank = data.images[row].similarRows.indexOf(otherRow);
  if (rank >= 0) return 2 + 1 / (1 + rank);
  let product = 0;
  for (let index = 0; index < width; index++) product += vectors[row * width + index] * vectors[otherRow * width + index];
  return product / data.vectorScale ** 2;
}

// A candidate is { name, keys, note, points, similarity }. Its `keys` are its thumbnails, the best first.
export class CandidateFinder {
  constructor(reviewCase) {
    this.reviewCase = reviewCase;
    this.ownRows = new Set(reviewCase.photos);
    this.rowsByName = groupRowsByName();
  }

  describeIndividual(name) {
    const proposed = this.reviewCase.candidates.find((each) => each.name === name);
    const individual = individualsByName.get(name);
    const seasonRows = (this.rowsByName.get(name) ?? []).filter((row) => !this.ownRows.has(row));
    const ranked = seasonRows.map((row) => [computeSimilarity(this.reviewCase.photos[0], row), row]).sort(([first], [second]) => second - first);
    const galleryRows = [...(proposed ? [proposed.photo] : []), ...(individual?.rows ?? [])];
    const keys = [...new Set([...galleryRows.map((row) => `g${row}`), ...ranked.map(([, row]) => `q${row}`)])];
    const note = formatPercent(proposed?.probability) || (individual ? formatCount(individual.imageCount, "image") : "new this season");
    return { name, keys: keys.slice(0, MAX_THUMBNAILS), note, points: proposed?.points ?? [], similarity: ranked[0]?.[0] };
  }

  listCandidates() {
    const newNames = [...this.rowsByName.keys()].filter((name) => !galleryNames.has(name));
    const fromSeason = newNames.map((name) => this.describeIndividual(name)).filter(({ keys }) => keys.length);
    fromSeason.sort((first, second) => second.similarity - first.similarity);
    const [proposed, similar] = [this.reviewCase.candidates.map(({ name }) => this.describeIndividual(name)), fromSeason.slice(0, MAX_SEASON_CANDIDATES)];
    return this.reviewCase.suggestion ? [...proposed, ...similar] : [...similar, ...proposed];
  }

  searchNames(text) {
    const folded = foldSpelling(text);
    const matches = folded ? listNames().filter((name) => foldSpelling(name).includes(folded)) : [];
    matches.sort((first, second) => first.length - second.length);
    return matches.slice(0, MAX_SEARCH_RESULTS).map((name) => this.describeIndividual(name));
  }
}
