declare module "*.sha256" {
  const text: string;
  export default text;
}
